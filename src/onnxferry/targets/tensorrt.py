"""The targets `tensorrt` and `tensorrt-rtx`: an installed builder for the verdict, and a table for where and why."""

import functools
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from onnxferry.analysis.forms import by_parameter
from onnxferry.analysis.types import type_string
from onnxferry.errors import RunError, UsageError
from onnxferry.graph import scopes
from onnxferry.graph.constants import constant_tensor
from onnxferry.graph.op_families import CASTS, QDQ
from onnxferry.graph.schemas import STANDARD_OPS, is_standard, op_names, standard_schema
from onnxferry.ops.tables import table, types_in
from onnxferry.runtime import isolation
from onnxferry.targets import tensorrt_builder
from onnxferry.targets.base import Failure, Signature, Target
from onnxferry.targets.tensorrt_builder import FULL, RTX, Complaint
from onnxferry.targets.tensorrt_limits import layer_name

#: The environment variable that, set to "table", keeps an installed TensorRT from being asked.
SOURCE_VARIABLE = "ONNXFERRY_TENSORRT"
#: The types of tensor that it has at all. It reads float64 as float32.
TYPES = types_in("float float16 bfloat16 double int32 int64 bool int8 uint8 int4 float8e4m3fn float4e2m1")
#: The table gives one list of types for an op. It is for the first input, but for the first output of these.
TYPED_BY_OUTPUT = op_names(
    "BlackmanWindow Constant ConstantOfShape HammingWindow HannWindow If Loop OneHot RandomNormal RandomNormalLike "
    "RandomUniform RandomUniformLike Where"
)

_TITLES = {FULL: "TensorRT", RTX: "TensorRT for RTX"}
# The parser finds an op by its name, in any domain. These are its own.
_OWN_OPS = op_names(
    "ImageScaler ParametricSoftplus ScaledTanh "
    "TRT_AveragePool TRT_Conv TRT_Deconv TRT_FP4DynamicQuantize TRT_FP8DequantizeLinear TRT_FP8QuantizeLinear "
    "TRT_FloorDiv TRT_Gather TRT_INT4DequantizeLinear TRT_INT4QuantizeLinear TRT_MXFP8DequantizeLinear "
    "TRT_MXFP8DynamicQuantize TRT_MXFP8QuantizeLinear TRT_MatMul TRT_MaxAverageBlendPool TRT_MaxPool "
    "TRT_RaggedSoftmax TRT_Resize TRT_Scale TRT_Shuffle TRT_Slice TRT_TopK_Min"
)
# The plug-ins that ship with TensorRT 10.15.
_PLUGINS = op_names(
    "BatchTilePlugin_TRT BatchedNMSDynamic_TRT BatchedNMS_TRT Clip_TRT CoordConvAC CropAndResizeDynamic "
    "CustomEmbLayerNormPluginDynamic CustomFCPluginDynamic CustomGeluPluginDynamic CustomQKVToContextPluginDynamic "
    "CustomSkipLayerNormPluginDynamic DecodeBbox3DPlugin DetectionLayer_TRT DisentangledAttention_TRT "
    "EfficientNMS_ONNX_TRT EfficientNMS_TRT FlattenConcat_TRT GenerateDetection_TRT GridAnchorRect_TRT GridAnchor_TRT "
    "GroupNormalizationPlugin InstanceNormalization_TRT LReLU_TRT ModulatedDeformConv2d MultilevelCropAndResize_TRT "
    "MultilevelProposeROI_TRT MultiscaleDeformableAttnPlugin_TRT NMSDynamic_TRT NMS_TRT Normalize_TRT "
    "PillarScatterPlugin PriorBox_TRT Proposal ProposalDynamic ProposalLayer_TRT PyramidROIAlign_TRT ROIAlign_TRT "
    "RPROI_TRT Region_TRT Reorg_TRT ResizeNearest_TRT SpecialSlice_TRT VoxelGeneratorPlugin"
)
# The table is what TensorRT for RTX builds. By NVIDIA's list of operators, TensorRT 10.15 differs in these.
_ONLY_FULL = {
    "DeformConv": "float float16",
    "NonMaxSuppression": "float float16",
    "NonZero": "float float16",
    "RoiAlign": "float float16",
}
_ONLY_RTX = op_names("Swish")


class TensorRt(Target):
    name = "tensorrt"
    title = _TITLES[FULL]
    has_sequences = False
    builds_both_branches = True
    rounds_doubles = True
    reads_any_opset = True
    #: The modules that may answer for it, the best first.
    modules: tuple[str, ...] = (FULL, RTX)

    @functools.cached_property
    def module(self) -> str | None:
        """The one that answers."""
        if (source := os.environ.get(SOURCE_VARIABLE, "")) not in ("", "table"):
            raise UsageError(f"{SOURCE_VARIABLE} is {source!r}. Set it to 'table', or leave it empty.")
        return None if source else next((module for module in self.modules if installed_version(module)), None)

    @property
    def answerer(self) -> str:
        """The installed TensorRT that answers, as a sentence calls it."""
        return self.title if self.module is None else _TITLES[self.module]

    @property
    def has_stand_in(self) -> bool:
        """Whether TensorRT for RTX answers for full TensorRT."""
        return self.module not in (None, self.modules[0])

    @property
    def basis(self) -> str:
        if self.module is None:
            return f"not run: the table of {self._table_source}"
        asked = f"the builder of {self.answerer} {installed_version(self.module)}, asked"
        return f"{asked}; it lacks most plug-ins of full TensorRT" if self.has_stand_in else asked

    @property
    def can_load(self) -> bool:
        return self.module is not None

    @property
    def opsets(self) -> Mapping[str, range]:
        return {"": range(9, 25)}

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        if (domain, op_type) not in STANDARD_OPS:
            return op_type in _OWN_OPS or op_type in _PLUGINS
        return not domain and op_type not in _ONLY_RTX and op_type in _types_by_op()

    def takes_types(self, node: ir.Node, opset: int, signature: Signature) -> bool:
        schema = standard_schema(node.op_type, opset, node.domain)
        # Their types are among the restrictions, since no cast would help.
        if schema is None or node.op_type in QDQ:
            return True
        inputs = zip(node.inputs, signature.inputs, strict=False)
        if any(kind == type_string(ir.DataType.INT8) and constant_tensor(value) is not None for value, kind in inputs):
            # To TensorRT, such a constant is a quantized weight, which only DequantizeLinear may read.
            return False
        parameters = schema.outputs if node.op_type in TYPED_BY_OUTPUT else schema.inputs
        main = {"T1", "T2"} if node.op_type in CASTS else {each.type_str for each in parameters[:1]}
        listed = types_in(_types_by_op()[node.op_type])
        given = [*by_parameter(schema.inputs, signature.inputs), *by_parameter(schema.outputs, signature.outputs)]
        return all(
            kind.replace("double", "float") in (listed if parameter.type_str in main else TYPES - types_in("uint8"))
            for parameter, kind in given
        )

    def load_applies_to(self, node: ir.Node, opset: int) -> bool:
        return not (self.has_stand_in and needs_full_tensorrt(node))

    def load(self, model: Path | bytes, *, optimize: bool = True) -> Failure | None:
        """A part of a model is only parsed, to find what crashes. TensorRT itself names the node that it refuses."""
        assert self.module is not None
        try:
            if isinstance(model, Path):
                return isolation.call(tensorrt_builder.build, self.module, str(model.absolute()))
            isolation.call(tensorrt_builder.parse, self.module, model)
        except isolation.WorkerLostError as error:
            return error.failure
        return None

    @property
    def _table_source(self) -> str:
        return f"{_TITLES[RTX]} {table('tensorrt')['version']}, with the ops and plug-ins of TensorRT 10.15"


class TensorRtRtx(TensorRt):
    name = "tensorrt-rtx"
    title = _TITLES[RTX]
    modules = (RTX,)

    def has_op(self, domain: str, op_type: str, opset: int) -> bool:
        if (domain, op_type) not in STANDARD_OPS:
            return op_type in _OWN_OPS
        return not domain and op_type in table("tensorrt")["ops"]

    @property
    def _table_source(self) -> str:
        return f"{self.title} {table('tensorrt')['version']}"


def needs_full_tensorrt(node: ir.Node) -> bool:
    """Whether full TensorRT has the node, and TensorRT for RTX lacks it."""
    if not is_standard(node):
        return node.op_type in _PLUGINS
    reduces = node.op_type == "ScatterElements" and node.attributes.get_string("reduction", "none") != "none"
    return reduces or node.op_type in _ONLY_FULL


def is_foreign(value: ir.Value) -> bool:
    """Whether the parser stops at the type of this input or weight, although nothing reads it."""
    kind = type_string(value.type)
    return kind is not None and not isinstance(value.type, ir.SequenceType) and kind not in TYPES


def blamed_nodes(complaints: tuple[Complaint, ...], model: ir.Model) -> Iterator[tuple[ir.Node | None, Complaint]]:
    """Each complaint, with the model's node that it is about if it tells."""
    nodes = list(scopes.nodes(model))
    for complaint in complaints:
        if 0 <= complaint.node_index < len(model.graph) and complaint.op_type:
            yield _node_at(model.graph[complaint.node_index], complaint, nodes), complaint
        else:
            yield _node_named_in(complaint.text, nodes), complaint


def _node_at(outer: ir.Node, complaint: Complaint, nodes: list[ir.Node]) -> ir.Node:
    named = [node for node in nodes if node.name == complaint.node_name and node.op_type == complaint.op_type]
    inner = [node for node in scopes.nodes([outer]) if node.op_type == complaint.op_type]
    return next((found[0] for found in (named, inner) if len(found) == 1), outer)


def _node_named_in(text: str, nodes: list[ir.Node]) -> ir.Node | None:
    """A layer's name may be followed by a number."""
    names = {layer_name(node): node for node in nodes if node.outputs}
    for name in sorted((name for name in names if name in text), key=len, reverse=True):
        # A name of letters alone could be a word of the message, unless it stands where TensorRT puts names.
        pattern = (
            rf"\({re.escape(name)}(_\d+)?:" if name.isalpha() else rf"(?<![\w/.]){re.escape(name)}(_\d+)?(?![\w/])"
        )
        if re.search(pattern, text):
            return names[name]
    return None


@functools.cache
def _types_by_op() -> dict[str, str]:
    return {**table("tensorrt")["ops"], **_ONLY_FULL}


@functools.cache
def installed_version(module: str) -> str | None:
    """None if that TensorRT is not installed, or does not start."""
    if importlib.util.find_spec(module) is None:
        return None
    try:
        with isolation.time_limit(isolation.DEFAULT_SECONDS):
            return isolation.call(tensorrt_builder.version_of, module)
    except (RunError, RuntimeError):
        return None
