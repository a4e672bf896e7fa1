"""How a conversion is to be compared with its original."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxferry.errors import UsageError
from onnxferry.io.files import PathLike, check_output
from onnxferry.io.sources import Arrays, files_in, sets_in
from onnxferry.runtime.isolation import DEFAULT_SECONDS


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
        if not self.compare and self.expected_sets:
            raise UsageError("--expect is for the comparison, which --no-compare omits.")
        if self.expected_sets and len(self.expected_sets) != len(self.input_sets):
            raise UsageError("give one --expect for each --inputs, in the same order.")

    @property
    def input_sets(self) -> list[Arrays]:
        return sets_in(self.inputs)

    @property
    def expected_sets(self) -> list[Arrays]:
        return sets_in(self.expect)

    @property
    def files(self) -> list[Path]:
        """Those that the comparison reads, which no output may replace."""
        return files_in(*self.input_sets, *self.expected_sets)

    def with_sizes(self, sizes: Mapping[str, int]) -> "Settings":
        """For a result in which these dimensions, or lengths of sequence inputs, are fixed."""
        for name, size in sizes.items():
            if (self.dims or {}).get(name, size) != size:
                raise UsageError(f"--dim gives {name!r} another size than {size}, at which it is fixed in the result.")
        return replace(self, dims={**(self.dims or {}), **sizes})

    def check_outputs(self, out: PathLike | None, sources: Sequence[object]) -> list[Path]:
        """Refuses a `proof_json` in the place of `out` or of one of `sources`. Returns all files that are read."""
        read = [*self.files, *files_in(*sources)]
        if self.proof_json is not None:
            check_output(Path(self.proof_json), read)
            if out is not None and Path(self.proof_json).resolve().is_relative_to(Path(out).resolve()):
                raise UsageError("--proof-json needs a place of its own, outside the output.")
        return read
