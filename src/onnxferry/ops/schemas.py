"""Gives onnx a schema for each custom op, so that its checker goes on past them."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxferry.graph import scopes
from onnxferry.ops.declared_schema import declared_schema
from onnxferry.ops.definition import FormError, Op
from onnxferry.ops.inference import infer_custom
from onnxferry.ops.registry import Registry

# onnx has one table of schemas for the whole process.
_lock = threading.RLock()


@contextlib.contextmanager
def registered(model: ir.Model, registry: Registry) -> Iterator[None]:
    """Inside, onnx knows the custom ops of this model that have a definition."""
    used = {(node.domain, node.op_type): op for node in scopes.nodes(model) if (op := registry.find(model, node))}
    with _lock, contextlib.ExitStack() as stack:
        for (domain, name), op in used.items():
            if not onnx.defs.has(name, domain):
                onnx.defs.register_schema(schema_of(op, domain, name))
                stack.callback(onnx.defs.deregister_schema, name, op.version, domain)
        yield


def schema_of(op: Op, domain: str | None = None, name: str | None = None) -> OpSchema:
    """The op's schema, under its own name or an alias, with its inference."""
    schema = declared_schema(op, domain, name)
    schema.set_type_and_shape_inference_function(functools.partial(_infer, op, schema.domain, schema.name))
    return schema


def _infer(op: Op, domain: str, name: str, context: Any) -> None:
    inputs = [_input(context, place) for place in range(context.get_num_inputs())]
    attributes = [
        ir.serde.deserialize_attribute(found) for key in op.attributes if (found := context.get_attribute(key))
    ]
    outputs = [
        ir.Value(name="output" if context.has_output(place) else "") for place in range(context.get_num_outputs())
    ]
    try:
        infos = infer_custom(op, ir.Node(domain, name, inputs, attributes, outputs=outputs))
    except FormError as error:
        raise onnx.shape_inference.InferenceError(str(error)) from None
    for place, info in enumerate(infos):
        if info is not None and info.dtype is not None:
            shape = (
                None if info.shape is None else [s if s is None or isinstance(s, str) else int(s) for s in info.shape]
            )
            context.set_output_type(place, onnx.helper.make_tensor_type_proto(int(info.dtype), shape))


def _input(context: Any, place: int) -> ir.Value | None:
    if not context.has_input(place):
        return None
    value = ir.Value(name=f"input{place}")
    if (kind := context.get_input_type(place)) is not None and kind.tensor_type.elem_type:
        value.type = ir.serde.deserialize_type_proto_for_type(kind)
        value.shape = ir.serde.deserialize_type_proto_for_shape(kind)
    if (data := context.get_input_data(place)) is not None and data.data_location != onnx.TensorProto.EXTERNAL:
        value.const_value = ir.serde.deserialize_tensor(data)
    return value
