"""Writes a 2-D array of any size to a file tile by tile, on two threads, with bounded memory."""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

#: Fills a tile with the array's values from (top, left) on.
Fill = Callable[[NDArray[Any], int, int], None]

#: A transposed tile is read and written in short runs, which grow with the tile. Each thread holds one.
TRANSPOSED_TILE_BYTES = 192 << 20
STRAIGHT_TILE_BYTES = 4 << 20
_THREADS = 2
#: How many short reads take as long as one short write.
_WRITE_COST = 4


def write_in_tiles(
    file: BinaryIO,
    shape: tuple[int, int],
    dtype: np.dtype[Any],
    fill: Fill,
    *,
    transposing: bool,
    advance: Callable[[int], None],
) -> None:
    """Writes the array row by row at the file's position. `transposing` says that its source runs column by column."""
    rows, columns = shape
    if rows * columns * dtype.itemsize <= STRAIGHT_TILE_BYTES:
        whole = np.empty(shape, dtype)
        fill(whole, 0, 0)
        file.write(bytes_of(whole))
        advance(whole.nbytes)
        return

    if transposing and min(shape) > 1:
        tile_rows, tile_columns = _transposed_tile(rows, columns, dtype.itemsize)
    else:
        tile_rows, tile_columns = _whole_rows(columns, STRAIGHT_TILE_BYTES // dtype.itemsize)
    start = file.tell()
    file_lock = threading.Lock()
    per_thread = threading.local()

    def write_tile(top: int, left: int) -> int:
        if not hasattr(per_thread, "buffer"):
            per_thread.buffer = np.empty(tile_rows * tile_columns, dtype)
        height, width = min(tile_rows, rows - top), min(tile_columns, columns - left)
        tile: NDArray[Any] = per_thread.buffer[: height * width].reshape(height, width)
        fill(tile, top, left)
        with file_lock:
            for index, run in enumerate([tile] if width == columns else tile):
                file.seek(start + ((top + index) * columns + left) * dtype.itemsize)
                file.write(bytes_of(run))
        return tile.nbytes

    # Few tiles are queued at a time, so an error or Ctrl-C waits only for those under way.
    pool = ThreadPoolExecutor(_THREADS)
    try:
        pending: deque[Future[int]] = deque()
        for top in range(0, rows, tile_rows):
            for left in range(0, columns, tile_columns):
                pending.append(pool.submit(write_tile, top, left))
                if len(pending) > _THREADS:
                    advance(pending.popleft().result())
        for future in pending:
            advance(future.result())
    finally:
        pool.shutdown(cancel_futures=True)
    file.seek(start + rows * columns * dtype.itemsize)


def bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _whole_rows(columns: int, capacity: int) -> tuple[int, int]:
    return max(1, capacity // columns), min(columns, capacity)


def _transposed_tile(rows: int, columns: int, itemsize: int) -> tuple[int, int]:
    """The tile shape that needs the fewest system calls: a read for each tile column, a write for each tile row."""
    capacity = min(TRANSPOSED_TILE_BYTES // itemsize, -(-rows * columns // _THREADS))

    def calls(tile: tuple[int, int]) -> int:
        down, across = -(-rows // tile[0]), -(-columns // tile[1])
        reads = down * columns if down > 1 else across
        writes = across * rows if across > 1 else down
        return reads + _WRITE_COST * writes

    heights = [capacity // columns, rows, math.isqrt(capacity // _WRITE_COST)]
    heights = [max(1, min(height, rows, capacity)) for height in heights]
    return min(((height, min(columns, capacity // height)) for height in heights), key=calls)
