"""ONNX's Backend interface, over the graph that `to-tf` saves.

from onnxferry.tensorflow import backend
outputs = backend.prepare(model).run([x])
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend.base import Backend, BackendRep, namedtupledict

from onnxferry.errors import InputError, UsageError
from onnxferry.graph.tensors import element_type
from onnxferry.io.loading import ModelSource, load_model
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import Registry, load_registry
from onnxferry.runtime.feeds import checked_feeds, fed_inputs
from onnxferry.runtime.sessions import Session
from onnxferry.tensorflow.library import tf
from onnxferry.tensorflow.sessions import tensorflow_session
from onnxferry.tensorflow.target import target

__all__ = ["TensorFlowBackend", "TensorFlowRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class TensorFlowRep(BackendRep):
    """A converted model."""

    def __init__(self, model: ir.Model, registry: Registry, device: str) -> None:
        kind, _, number = device.partition(":")
        self._model, self._place = model, f"/{'CPU' if kind == 'CPU' else 'GPU'}:{number or 0}"
        self._names = [str(value.name) for value in model.graph.outputs]
        self._results = namedtupledict("Outputs", self._names)
        with tf.device(self._place):
            self.session = tensorflow_session(model, registry, "cpu" if kind == "CPU" else "gpu")

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a mapping by name, or one array. Index the result by place or by name.

        A sequence is a list of arrays, and an absent optional is None.
        """
        if not isinstance(inputs, Mapping):
            given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            values = fed_inputs(self._model)
            values = values if len(given) <= len(values) else list(self._model.graph.inputs)
            if len(given) > len(values):
                raise InputError(f"the model takes {len(values)} inputs, not {len(given)}.")
            inputs = {str(value.name): data for value, data in zip(values, given, strict=False)}
        with tf.device(self._place):
            results = self.session(checked_feeds(self._model, inputs))
        return tuple.__new__(self._results, [results[name] for name in self._names])


class TensorFlowBackend(Backend):
    """Refusals are `OnnxferryError`s. `ops` names further custom ops, as it does everywhere."""

    @classmethod
    def is_compatible(
        cls, model: ModelSource, device: str = "CPU", ops: OpSource | Iterable[OpSource] = (), **kwargs: Any
    ) -> bool:
        return cls.supports_device(device) and not target().refusals(load_model(model), load_registry(ops))

    @classmethod
    def prepare(
        cls, model: ModelSource, device: str = "CPU", ops: OpSource | Iterable[OpSource] = (), **kwargs: Any
    ) -> TensorFlowRep:
        if not cls.supports_device(device):
            raise UsageError(f'TensorFlow sees no device {device!r}. Choose "CPU", or "CUDA" if there is a GPU.')
        return TensorFlowRep(load_model(model), load_registry(ops), device)

    @classmethod
    def run_model(cls, model: ModelSource, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` has a value for each input that the node names. `opset_version` is that of the node's domain."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}.")
        feeds = dict(inputs if isinstance(inputs, Mapping) else zip(names, inputs, strict=True))
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], "node", [_info(*pair) for pair in feeds.items()], outputs)
        newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))[1]
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, number = device.partition(":")
        found = tf.config.list_logical_devices({"CPU": "CPU", "CUDA": "GPU"}.get(kind, "none"))
        return (number or "0").isdecimal() and int(number or 0) < len(found)


@contextmanager
def runtime(model: ir.Model, registry: Registry) -> Iterator[Session]:
    yield TensorFlowRep(model, registry, "CPU").session


def _info(name: str, data: Any) -> onnx.ValueInfoProto:
    if isinstance(data, list) and data and isinstance(data[0], np.ndarray):
        return onnx.helper.make_tensor_sequence_value_info(name, int(element_type(data[0])), None)
    array = np.asarray(data)
    return onnx.helper.make_tensor_value_info(name, int(element_type(array)), array.shape)


is_compatible = TensorFlowBackend.is_compatible
prepare = TensorFlowBackend.prepare
run_model = TensorFlowBackend.run_model
run_node = TensorFlowBackend.run_node
supports_device = TensorFlowBackend.supports_device
