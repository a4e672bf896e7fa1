"""Makes a list of layers obey LBANN's graph rules, and keeps it clear of the fault of layers that run in place."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from onnxferry.graph.names import UniqueNames
from onnxferry.graph.reachability import reached
from onnxferry.lbann.from_onnx.net import Sample, Step
from onnxferry.lbann.model import in_place
from onnxferry.lbann.model.schema import Empty

StepOutput = tuple[Step, int]


def needed(steps: Sequence[Step], ends: Iterable[Step]) -> list[Step]:
    """The input layers, and then the others that lead to the ends."""
    wanted = reached(ends, lambda step: [*(x.step for x in step.inputs), *filter(None, [step.hint])])
    return [step for step in steps if step.kind == "input"] + [s for s in steps if s in wanted and s.kind != "input"]


def readers_of(steps: Sequence[Step]) -> dict[StepOutput, list[Step]]:
    readers = defaultdict(list)
    for step in steps:
        for x in step.inputs:
            readers[x.step, x.output].append(step)
    return readers


def connected(steps: Sequence[Step]) -> list[Step]:
    """LBANN counts a repeated parent once, and gives each piece of a slice to exactly one child."""
    readers, result = readers_of(steps), []
    for step in steps:
        if step.kind == "sum" and len(step.inputs) == 1:
            # It would run in place, and discard its input when it makes room for its output.
            step.kind = "identity"
        seen = set()
        for place, x in enumerate(step.inputs):
            if x.step in seen:
                result.append(copy := _after(x, "identity"))
                step.inputs[place] = Sample(copy, x.dims)
            seen.add(x.step)
        result.append(step)
        for output, dims in enumerate(step.shapes if step.kind == "slice" else ()):
            if len(own := readers[step, output]) != 1:
                result.append(_between(Sample(step, dims, output), own))
    return result


def guarded(steps: Sequence[Step], also_read: Collection[Step], chosen: Callable[[Step], bool]) -> list[Step]:
    """Puts an identity after each chosen layer that could overwrite what is still needed, which LBANN then avoids.

    `also_read` are the layers that the objective function or a metric reads.
    """
    readers, result = readers_of(steps), []
    # Whether something else needs the memory that holds a layer's output: a sibling, or the backward pass.
    is_needed: dict[Step, bool] = {}
    # The layers with several children. LBANN puts a split after each, which is then those children's parent.
    is_split: set[Step] = set()
    for step in steps:
        result.append(step)
        own = [reader for output in range(len(step.shapes)) for reader in readers[step, output]]
        parent = step.inputs[0].step if len(step.inputs) == 1 else None
        inherits = parent is not None and is_needed[parent]
        parent_kind = "split" if parent is None or parent in is_split else parent.kind
        is_exposed = inherits and in_place.may_overwrite(step.kind, parent_kind)
        is_safe = step not in also_read and len(own) == 1 and in_place.prevents_in_place(own[0].kind)
        has_several = len(own) + (step in also_read) > 1
        if is_exposed and not is_safe and chosen(step):
            result.append(guard := _between(Sample(step, step.shapes[0]), own, "identity"))
            is_needed[guard] = has_several or in_place.keeps_output(step.kind)
        if has_several and step.kind != "slice":
            is_split.add(step)
        fans_out = has_several and (step.kind != "slice" or step.data_layout != "data_parallel")
        passes_on = inherits and in_place.is_view(step.kind, step.data_layout)
        is_needed[step] = fans_out or passes_on or in_place.keeps_output(step.kind)
    return result


def give_names(steps: Sequence[Step]) -> None:
    """Numbers the layers and weights whose names clash."""
    weights = list(dict.fromkeys(each for step in steps for each in step.weights))
    for things in (sorted(steps, key=lambda step: not step.named), weights):
        names = UniqueNames()
        for thing in things:
            thing.name = names.fresh(thing.name)


def _after(x: Sample, kind: str) -> Step:
    source = x.step
    made = Step(f"{source.name}.{kind}", kind, Empty(), [x], [x.dims], data_layout=source.data_layout)
    made.datatype = source.datatype
    return made


def _between(x: Sample, readers: Sequence[Step], kind: str = "") -> Step:
    """A layer that takes over a tensor's readers: an identity, or with none, a sink."""
    made = _after(x, kind or ("identity" if readers else "dummy"))
    for reader in readers:
        reader.inputs = [replace(y, step=made, output=0) if y == x else y for y in reader.inputs]
    return made
