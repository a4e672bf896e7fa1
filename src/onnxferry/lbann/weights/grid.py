"""Puts together a matrix that was dealt out cyclically over a grid of MPI ranks.

The grid is not recorded anywhere, so every grid is tried against the sizes of the pieces. Ranks fill a grid column by
column. A distribution names, for the matrix's rows and then its columns, what they are dealt over: the grid's rows
(MC), its columns (MR), all ranks in either order (VC, VR), or nothing (STAR).
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import InputError, listed
from onnxferry.lbann.weights.dense import DenseMatrix
from onnxferry.lbann.weights.matrix import SeekableMatrix

Distribution = tuple[str, str]
#: The rows and the columns of the whole matrix that one piece holds.
Share = tuple[range, range]

_GATHER = "Gather the files of all ranks, from one run only, or pick another snapshot with --snapshot."


class DealtMatrix(SeekableMatrix):
    def __init__(self, height: int, width: int, pieces: Mapping[Share, DenseMatrix]) -> None:
        dtype = next(iter(pieces.values())).dtype
        super().__init__(height, width, dtype, tuple(piece.files[0] for piece in pieces.values()))
        self._pieces = pieces

    def fill(self, block: Array, row: int, column: int) -> None:
        for (rows, columns), piece in self._pieces.items():
            top, left = (rows.start - row) % rows.step, (columns.start - column) % columns.step
            part = block[top :: rows.step, left :: columns.step]
            piece.fill(part, (row + top) // rows.step, (column + left) // columns.step)


def assemble(
    pieces: Mapping[int, DenseMatrix],
    ranks: int,
    height: int,
    width: int,
    distributions: Sequence[Distribution],
    *,
    place: Path,
    name: str,
) -> DealtMatrix:
    """The matrix that `ranks` ranks hold under one of `distributions`. A rank without a piece holds nothing."""
    deals: list[dict[Share, int]] = []
    # More ranks than this leave most without a file, and a stray rank number could be astronomical.
    if ranks <= len(pieces) + (1 << 16):
        for grid_height in (divisor for divisor in range(1, ranks + 1) if ranks % divisor == 0):
            for distribution in distributions:
                deal = _deal(pieces, (grid_height, ranks // grid_height), distribution, height, width)
                if deal and deal not in deals:
                    deals.append(deal)
    sizes = listed(f"rank {rank}: {piece.height} x {piece.width}" for rank, piece in sorted(pieces.items()))
    if not deals:
        raise InputError(
            f"{place}: the pieces of {name!r} ({sizes}) do not make up the {height} x {width} matrix that the model "
            f"needs, on any grid of ranks. A rank is missing, or they belong to another model or input shape. {_GATHER}"
        )
    if len(deals) > 1:
        raise InputError(
            f"{place}: the pieces of {name!r} ({sizes}) fit several grids of ranks, which order the values "
            "differently. Use a shared checkpoint or a text or binary dump of this run."
        )
    chosen = {share: pieces[rank] for share, rank in deals[0].items()}
    if len({piece.dtype for piece in chosen.values()}) > 1:
        raise InputError(f"{place}: the pieces of {name!r} differ in bytes per value, so one is truncated. {_GATHER}")
    if any(set(distribution) == {"MR", "STAR"} for distribution in distributions):
        _refuse_copies(list(chosen.values()), place, name)
    return DealtMatrix(height, width, chosen)


def _deal(
    pieces: Mapping[int, DenseMatrix], grid: tuple[int, int], distribution: Distribution, height: int, width: int
) -> dict[Share, int] | None:
    """The first rank that holds each share; None if the pieces have other sizes than this grid gives them."""
    holders: dict[Share, int] = {}
    for rank in range(grid[0] * grid[1]):
        rows, columns = _indices(distribution[0], rank, grid, height), _indices(distribution[1], rank, grid, width)
        piece = pieces.get(rank)
        if rows and columns:
            if piece is None or (piece.height, piece.width) != (len(rows), len(columns)):
                return None
            holders.setdefault((rows, columns), rank)
        elif piece is not None and piece.height * piece.width:
            return None
    return holders


def _indices(dealt_over: str, rank: int, grid: tuple[int, int], count: int) -> range:
    grid_height, grid_width = grid
    grid_column, grid_row = divmod(rank, grid_height)
    first, step = {
        "STAR": (0, 1),
        "MC": (grid_row, grid_height),
        "MR": (grid_column, grid_width),
        "VC": (rank, grid_height * grid_width),
        "VR": (grid_row * grid_width + grid_column, grid_height * grid_width),
    }[dealt_over]
    return range(first, count, step)


def _refuse_copies(pieces: Sequence[DenseMatrix], place: Path, name: str) -> None:
    """Ranks of one grid column hold the same shard. With the last ranks lost, their sizes pass for a flatter grid."""
    if len(pieces) < 2 or (pieces[0].height, pieces[0].width) != (pieces[1].height, pieces[1].width):
        return
    first, second = corners = np.empty((2, min(pieces[0].height, 1024), min(pieces[0].width, 64)))
    with np.errstate(invalid="ignore"):
        for piece, corner in zip(pieces, corners, strict=False):
            piece.fill(corner, 0, 0)
    if np.array_equal(first, second) and not np.isin(first, (0, 1)).all():
        raise InputError(
            f"{place}: two shards of {name!r} hold the same values, so the folders of the last ranks are "
            f"probably missing. {_GATHER}"
        )
