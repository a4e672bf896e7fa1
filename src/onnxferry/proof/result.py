"""What a comparison found, as a value, in words and as JSON."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Literal

from onnxferry.errors import counted, listed, with_lines


@dataclass(frozen=True)
class ComparedOutput:
    name: str
    #: On how many draws it was compared and showed something.
    draws: int
    #: Over all draws. Infinite where there is none to take, as between shapes.
    largest_difference: float


@dataclass(frozen=True)
class Gap:
    """Something that was not compared."""

    #: An output's name, or an op with the paths of its nodes. Empty for the whole model.
    what: str
    why: str


@dataclass(frozen=True)
class Proof:
    """The outcome of comparing a conversion with its original. It is true only if the results match.

    Attributes:
        before: The runtime of the original.
        after: The runtime of the result.
        inputs: Which inputs were used, in words.
        draws: On how many sets of inputs the whole models were compared.
        outputs: The outputs that were compared.
        nodes: How many nodes were also compared on their own, with inputs made for them.
        not_compared: What was left out, and why.
        differences: What differs.
        notes: What was allowed or done differently, such as shared noise.
    """

    before: str = ""
    after: str = ""
    inputs: str = ""
    draws: int = 0
    outputs: tuple[ComparedOutput, ...] = ()
    nodes: int = 0
    not_compared: tuple[Gap, ...] = ()
    differences: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Literal["match", "differ", "partly compared", "not compared"]:
        if self.differences:
            return "differ"
        if not self.nodes and not any(output.draws for output in self.outputs):
            return "not compared"
        return "partly compared" if self.not_compared else "match"

    @property
    def largest_difference(self) -> float:
        return max((output.largest_difference for output in self.outputs), default=0.0)

    def __bool__(self) -> bool:
        return self.verdict == "match"

    def __str__(self) -> str:
        if self.verdict == "differ":
            return with_lines(f"the results differ from those of the original ({self._how}):", self.differences)
        gaps = [f"{gap.what}: {gap.why}" if gap.what else gap.why for gap in self.not_compared]
        if self.verdict == "not compared":
            if len(gaps) > 1:
                return with_lines("the results were not compared:", gaps)
            return f"the results were not compared: {listed(gaps) or 'there was nothing to compare.'}"
        scope = counted(sum(output.draws > 0 for output in self.outputs), "output")
        scope += f" on {counted(self.draws, 'draw')}"
        if self.nodes:
            scope += f", and {counted(self.nodes, 'node')} in isolation"
        details = [f"Compared: {scope}.", *self.notes, f"The largest difference is {self.largest_difference:.2g}."]
        if self.verdict == "match":
            return " ".join([f"The results match on {self.inputs} ({self._runtimes}).", *details])
        head = " ".join([f"only a part was compared, and it agrees ({self._how}).", *details, "Not compared:"])
        return with_lines(head, gaps)

    def to_json(self) -> str:
        """The attributes and the `verdict`. An infinite difference is null."""
        fields = asdict(self)
        for output in fields["outputs"]:
            if math.isinf(output["largest_difference"]):
                output["largest_difference"] = None
        return json.dumps({"verdict": self.verdict, **fields}, indent=2) + "\n"

    @property
    def _runtimes(self) -> str:
        return self.before if self.before == self.after else f"{self.before} before, {self.after} after"

    @property
    def _how(self) -> str:
        return f"{self.inputs}; {self._runtimes}"
