"""Parses every other block of a large text file in a second process, as simdjson holds the interpreter's lock.

The process is only a shortcut. If it cannot start, stops or disagrees, the caller parses the block itself, so errors
are found and worded in one place. It runs this file as a script, because importing the package would take too long.
"""

import contextlib
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

#: The caller parses these blocks alone, while the process starts.
HEAD_START = 96
_WHITESPACE = b" \t\r\n"


class SecondCore:
    """For UTF-8 without a byte order mark. Block i ends at the last whitespace in (i + 1) * `block_bytes` bytes."""

    def __init__(self, path: Path, block_bytes: int, *, expect_column: bool) -> None:
        self._first = HEAD_START
        self._offset = 0
        self._arguments = [str(path), str(block_bytes), str(self._first), str(int(expect_column))]
        self._process: subprocess.Popen[bytes] | None = None

    def parsed(self, index: int, text: bytes) -> tuple[Any, ...] | None:
        """The fields of the parsed block, if it is this process's to parse. Ask for every block, in order."""
        span = self._offset, len(text)
        self._offset += len(text)
        if index == 0:
            self._start()
        if not self._process or not self._process.stdout or index < self._first or (index - self._first) % 2:
            return None
        # The pickles come from this very file, and hold nothing but arrays and counts.
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            found_span, *fields = pickle.load(self._process.stdout)
            if found_span == span:
                return tuple(fields)
        self.close()
        return None

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()

    def _start(self) -> None:
        # In a frozen or embedding program, the executable is that program.
        if (os.cpu_count() or 1) > 1 and Path(sys.executable or "").name.lower().startswith("python"):
            with contextlib.suppress(OSError):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__, *self._arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    pipesize=1 << 20,
                )


def _serve(path: Path, block_bytes: int, first: int, expect_column: bool) -> None:
    parser = runpy.run_path(str(Path(__file__).with_name("numbers.py")))["NumberParser"]()
    in_words = bytes(byte for byte in range(256) if byte not in _WHITESPACE)
    with path.open("rb", buffering=0) as file, open(sys.stdout.fileno(), "wb", closefd=False) as out:
        for start in range(first * block_bytes, path.stat().st_size, 2 * block_bytes):
            file.seek(max(0, start - 4096))
            before = file.read(min(start, 4096))
            begun = before[len(before.rstrip(in_words)) :]
            text = begun + file.read(block_bytes).rstrip(in_words)
            span = start - len(begun), len(text)
            pickle.dump((span, *parser.parse(text, expect_column=expect_column)), out, protocol=5)
            out.flush()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "1")
