"""How a conversion is to be compared with its original."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxferry.errors import UsageError
from onnxferry.io.files import PathLike, check_output
from onnxferry.runtime.isolation import DEFAULT_SECONDS

#: Values by name, or an .npz file.
Arrays = PathLike | Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    """The keywords that every converting function takes, in their order there. docs/proof.md describes them."""

    compare: bool = True
    inputs: Arrays | Sequence[Arrays] | None = None
    expect: Arrays | Sequence[Arrays] | None = None
    shape: Mapping[str, Sequence[int]] | None = None
    dims: Mapping[str, int] | None = None
    seed: int = 0
    rtol: float | None = None
    atol: float | None = None
    require_proof: bool = False
    proof_json: PathLike | None = None
    timeout: float = DEFAULT_SECONDS

    def __post_init__(self) -> None:
        if not self.compare and self.require_proof:
            raise UsageError("--require-proof demands the comparison that --no-compare omits.")
        if self.expected_sets and len(self.expected_sets) != len(self.input_sets):
            raise UsageError("give one --expect for each --inputs, in the same order.")

    @property
    def input_sets(self) -> list[Arrays]:
        return _several(self.inputs)

    @property
    def expected_sets(self) -> list[Arrays]:
        return _several(self.expect)

    @property
    def files(self) -> list[Path]:
        """Those that the comparison reads, which no output may replace."""
        sources = [*self.input_sets, *self.expected_sets]
        return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]

    def with_sizes(self, sizes: Mapping[str, int]) -> "Settings":
        """For a result in which these dimensions, or lengths of sequence inputs, are fixed."""
        for name, size in sizes.items():
            if (self.dims or {}).get(name, size) != size:
                raise UsageError(f"--dim gives {name!r} another size than {size}, at which it is fixed in the result.")
        return replace(self, dims={**(self.dims or {}), **sizes})

    def check_outputs(self, out: PathLike | None, sources: Sequence[object]) -> list[Path]:
        """Refuses a `proof_json` in the place of `out` or of one of `sources`. Returns all files that are read."""
        read = [*self.files, *(Path(source) for source in sources if isinstance(source, str | os.PathLike))]
        if self.proof_json is not None:
            check_output(Path(self.proof_json), read)
            if out is not None and Path(self.proof_json).resolve().is_relative_to(Path(out).resolve()):
                raise UsageError("--proof-json needs a place of its own, outside the output.")
        return read


def _several(given: Arrays | Sequence[Arrays] | None) -> list[Arrays]:
    if given is None:
        return []
    if isinstance(given, list | tuple) and given and all(isinstance(s, str | os.PathLike | Mapping) for s in given):
        return list(given)
    # Anything else is one set, or is refused when it is read.
    return [given]  # type: ignore[list-item]
