"""For each version at which a standard op changed, how to keep a node's meaning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.graph.builder import Builder
from onnxferry.graph.constants import constant_array


class UpgradeError(Exception):
    """The node has no equal in the newer opset."""


@dataclass
class Upgrade:
    """Edits one node in place. Nodes that it adds are written for the opset at which the model ends."""

    node: ir.Node
    b: Builder
    opset: int

    def take(self, attribute: str, default: Any = None) -> Any:
        """Removes an attribute and returns its value."""
        found = self.node.attributes.pop(attribute, None)
        return default if found is None else found.value

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes[attribute].value if attribute in self.node.attributes else default

    def set(self, **attributes: Any) -> None:
        self.node.attributes.update((made.name, made) for made in ir.convenience.convert_attributes(attributes))

    def input(self, place: int) -> ir.Value:
        value = self.node.inputs[place] if place < len(self.node.inputs) else None
        if value is None:
            raise UpgradeError(f"input {place} is missing.")
        return value

    def set_input(self, place: int, value: ir.Value | None) -> None:
        self.node.resize_inputs(max(place + 1, len(self.node.inputs)))
        self.node.replace_input_with(place, value)

    def before(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        made = self.b.node(op_type, inputs, attributes)
        assert self.node.graph is not None
        self.node.graph.insert_before(self.node, made)
        return made.outputs[0]

    def constant(self, value: Any, dtype: Any = np.int64) -> ir.Value:
        # A node, since a function has no initializers. Before opset 9 it could hold only floats.
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        if self.opset < 9 and array.dtype.kind != "f":
            wide = self.before("Constant", value=ir.tensor(array.astype(np.float64)))
            return self.before("Cast", wide, to=int(ir.DataType.INT64))
        return self.before("Constant", value=ir.tensor(array))

    def move(self, attribute: str, place: int, dtype: Any = np.int64, default: Any = None) -> None:
        """Turns an attribute into an input."""
        if (value := self.take(attribute, default)) is not None and np.size(value):
            self.set_input(place, self.constant(value, dtype))

    def dtype(self) -> np.dtype[Any]:
        if (dtype := self.input(0).dtype) is None:
            raise UpgradeError("the type of its input is unknown.")
        return dtype.numpy()

    def rank(self, place: int) -> int:
        if (shape := self.input(place).shape) is None:
            raise UpgradeError(f"the rank of input {place} is unknown.")
        return len(shape)

    def pad_rank(self, place: int, count: int) -> None:
        """Appends axes of size 1 to an input."""
        if count > 0:
            shape = self.constant([0] * self.rank(place) + [1] * count)
            self.set_input(place, self.before("Reshape", self.input(place), shape))

    def only_first_output(self) -> None:
        if any(value.uses() or value.is_graph_output() for value in self.node.outputs[1:]):
            raise UpgradeError("its further outputs changed their meaning.")
        self.node.resize_outputs(1)


Rule = Callable[[Upgrade], None]
RULES: dict[str, dict[int, Rule]] = {}
#: Ops whose rules read types or ranks.
NEED_TYPES: set[str] = set()
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"


def _at(version: int, op_types: str, *, typed: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for op_type in op_types.split():
            RULES.setdefault(op_type, {})[version] = rule
            if typed:
                NEED_TYPES.add(op_type)
        return rule

    return register


@_at(2, "LpPool GlobalLpPool")
def _whole_norm(u: Upgrade) -> None:
    if (p := u.get("p", 2.0)) != int(p):
        raise UpgradeError(f"p={p} is not a whole number.")
    u.set(p=int(p))


@_at(2, "Pad")
def _paddings(u: Upgrade) -> None:
    u.set(pads=u.take("paddings"))


@_at(2, "Split")
@_at(6, "Tile")
def _first_form(u: Upgrade) -> None:
    if len(u.node.inputs) > 1:
        raise UpgradeError("its first version took other inputs.")


@_at(4, "Concat")
def _concat_axis(u: Upgrade) -> None:
    u.set(axis=u.get("axis", 1))


@_at(5, "Reshape")
def _reshape(u: Upgrade) -> None:
    u.set_input(1, u.constant(u.take("shape", [])))


@_at(6, "Cast")
def _cast(u: Upgrade) -> None:
    if (name := str(u.take("to")).upper()) not in ir.DataType.__members__:
        raise UpgradeError("before opset 6, its attribute `to` must be the name of a type.")
    u.set(to=int(ir.DataType[name]))


@_at(6, "Selu")
def _selu(u: Upgrade) -> None:
    u.set(alpha=u.get("alpha", 1.6732), gamma=u.get("gamma", 1.0507))


@_at(7, "Add Sub Mul Div Pow And Or Xor Equal Greater Less", typed=True)
def _broadcast(u: Upgrade) -> None:
    axis = u.take("axis")
    if u.take("broadcast", 0) and axis is not None:
        u.pad_rank(1, u.rank(0) - axis % u.rank(0) - u.rank(1))


@_at(7, "PRelu", typed=True)
def _slope_by_channel(u: Upgrade) -> None:
    if u.rank(1) == 1:
        u.pad_rank(1, u.rank(0) - 2)


@_at(7, "Gemm RNN GRU LSTM")
def _drop_hints(u: Upgrade) -> None:
    u.take("broadcast")
    u.take("output_sequence")


@_at(7, "BatchNormalization Dropout")
def _is_test(u: Upgrade) -> None:
    if not u.take("is_test", 0):
        raise UpgradeError("it is in training mode (is_test=0).")


@_at(7, "Upsample")
def _upsample_scales(u: Upgrade) -> None:
    u.set(scales=[1.0, 1.0, u.take("height_scale"), u.take("width_scale")])
    u.set(mode=u.get("mode", "nearest").removeprefix("bi"))


@_at(9, "BatchNormalization")
def _spatial(u: Upgrade) -> None:
    if not u.take("spatial", 1):
        raise UpgradeError("spatial=0 is gone.")


@_at(9, "Scan")
def _scan(u: Upgrade) -> None:
    raise UpgradeError("Scan lost its batch axis at opset 9.")


@_at(9, "Upsample")
def _scales_input(u: Upgrade) -> None:
    u.move("scales", 1, np.float32)


@_at(10, "Upsample")
def _upsample(u: Upgrade) -> None:
    u.node.op_type = "Resize"
    u.node.meta["upsamples"] = True


@_at(10, "Slice")
def _slice(u: Upgrade) -> None:
    for place, name in enumerate(("starts", "ends", "axes"), 1):
        u.move(name, place)


@_at(10, "TopK")
def _top_k(u: Upgrade) -> None:
    u.set_input(1, u.constant([u.take("k")]))


@_at(10, "Dropout")
@_at(14, "BatchNormalization")
def _one_output(u: Upgrade) -> None:
    if u.node.op_type == "BatchNormalization" and any(value.name for value in u.node.outputs[1:]):
        raise UpgradeError("it is in training mode.")
    u.only_first_output()


@_at(11, "Clip", typed=True)
def _clip(u: Upgrade) -> None:
    dtype = u.dtype()
    # The old bounds default to float's range, the new ones to that of the input's type.
    widest = float(np.finfo(np.float32).max)
    u.move("min", 1, dtype, -widest if dtype == np.float64 else None)
    u.move("max", 2, dtype, widest if dtype == np.float64 else None)


@_at(11, "Pad", typed=True)
def _pad(u: Upgrade) -> None:
    u.move("pads", 1)
    if value := u.take("value"):
        u.set_input(2, u.constant(value, u.dtype()))


@_at(11, "Resize")
def _resize(u: Upgrade) -> None:
    scales = u.input(1)
    if u.get("mode", "nearest") == "nearest":
        # Opset 10 rounds down along an axis that grows, and up along one that shrinks.
        known = np.ones(1) if u.node.meta.pop("upsamples", False) else constant_array(scales)
        if known is None or known.min() < 1 < known.max():
            raise UpgradeError("nearest resizing needs constant scales that all grow or all shrink.")
        u.set(nearest_mode="ceil" if known.min() < 1 else "floor")
    u.set(coordinate_transformation_mode="asymmetric")
    u.set_input(2, scales)
    u.set_input(1, u.constant([], np.float32))


@_at(11, "Scatter")
def _scatter(u: Upgrade) -> None:
    u.node.op_type = "ScatterElements"


@_at(12, "Dropout")
def _ratio(u: Upgrade) -> None:
    u.move("ratio", 1, np.float32)


@_at(13, "Resize")
def _resize_inputs(u: Upgrade) -> None:
    if u.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise UpgradeError("coordinate_transformation_mode=tf_half_pixel_for_nn is gone.")
    if len(u.node.inputs) > 3 and u.node.inputs[3] is not None:
        u.set_input(2, None)
    if u.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        u.set_input(1, None)


@_at(13, "Softmax LogSoftmax Hardmax", typed=True)
def _flattening(u: Upgrade) -> None:
    """These worked on all axes from `axis` on as one."""
    x, axis = u.input(0), u.get("axis", 1)
    u.set(axis=-1)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return
    shape = u.before("Shape", x)
    u.set_input(0, u.before("Flatten", x, axis=axis))
    flat, graph = u.node.outputs[0], u.node.graph
    assert graph is not None
    reshape = u.b.node("Reshape", [None, shape], {"allowzero": 1 if u.opset >= 14 else None})
    (y,) = reshape.outputs
    y.name, flat.name, y.type, y.shape, flat.shape = flat.name, y.name, flat.type, flat.shape, None
    flat.replace_all_uses_with(y, replace_graph_outputs=True)
    reshape.replace_input_with(0, flat)
    graph.insert_after(u.node, reshape)


@_at(13, "Squeeze Unsqueeze ReduceSum")
@_at(18, " ".join(f"Reduce{name}" for name in _REDUCTIONS.split()))
def _axes(u: Upgrade) -> None:
    u.move("axes", 1)


@_at(13, "Split")
def _split_sizes(u: Upgrade) -> None:
    u.move("split", 1)


@_at(16, "RoiAlign")
def _roi_align(u: Upgrade) -> None:
    u.set(coordinate_transformation_mode="output_half_pixel")


@_at(18, "Split")
def _split_count(u: Upgrade) -> None:
    if not any(u.node.inputs[1:]):
        u.set(num_outputs=len(u.node.outputs))


@_at(20, "DFT")
def _dft(u: Upgrade) -> None:
    u.move("axis", 2, default=1)


@_at(20, "GridSample")
def _grid_sample(u: Upgrade) -> None:
    u.set(mode=u.get("mode", "bilinear").removeprefix("bi"))


@_at(21, "GroupNormalization")
def _scale_by_channel(u: Upgrade) -> None:
    """Scale and bias had a value for each group, and now have one for each channel."""
    channels = u.before("Shape", u.input(0), start=1, end=2)
    repeats = u.before("Concat", u.constant([1]), u.before("Div", channels, u.constant([u.get("num_groups")])), axis=0)
    for place in (1, 2):
        column = u.before("Reshape", u.input(place), u.constant([-1, 1]))
        u.set_input(place, u.before("Reshape", u.before("Expand", column, repeats), u.constant([-1])))
