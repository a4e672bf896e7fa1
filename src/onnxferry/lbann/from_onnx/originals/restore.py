"""Brings back the layers of a model that came from LBANN.

The marks on the nodes are only a claim. A layer returns if converting it again gives exactly these nodes; if they were
edited, they are converted like any others, under the layer's name.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxferry.analysis.symbolic import Size
from onnxferry.data import Array
from onnxferry.errors import OnnxferryError, UnsupportedError
from onnxferry.lbann.from_onnx.net import Net, Sample, Step, Stored
from onnxferry.lbann.from_onnx.originals import abilities
from onnxferry.lbann.from_onnx.originals.candidates import candidates, output_indices, recorded_settings
from onnxferry.lbann.from_onnx.originals.groups import Group
from onnxferry.lbann.from_onnx.originals.matching import Matcher
from onnxferry.lbann.from_onnx.originals.patterns import NOWHERE, LayerPattern, LayerSource, Original, pattern_of
from onnxferry.lbann.from_onnx.originals.permutations import moved_indices
from onnxferry.lbann.from_onnx.values import Batch, Const, Flow, NodeInput, Unknown, sample_dims
from onnxferry.lbann.model import devices, meanings, releases
from onnxferry.lbann.model import layer_messages as messages
from onnxferry.lbann.model.network import DTYPE_NAMES, DTYPES, SINKS, Device, Dims, Layer
from onnxferry.lbann.model.operator_messages import OPERATORS
from onnxferry.lbann.model.schema import Message
from onnxferry.lbann.model.topology import count_outputs
from onnxferry.lbann.to_onnx import marks
from onnxferry.lbann.to_onnx.layers import CONVERTERS
from onnxferry.lbann.to_onnx.parameters import LayerParameter, cleared_embedding
from onnxferry.lbann.to_onnx.reshapes import STACKED_RANKS, leading_dims

_TODAY = releases.release_span("0.105")
# Up to this many parents, every order is tried.
_FEW_PARENTS = 4


class Restorer:
    def __init__(self, net: Net, known: Callable[[ir.Value], NodeInput], batch_size: Size, *, doubles: bool) -> None:
        """`doubles` says that the model's inputs are, as are those of an LBANN that was built for them."""
        self._default_dtype = np.dtype(np.float64 if doubles else np.float32)
        self._net, self._known, self._batch_size = net, known, batch_size
        self._batch = None if batch_size == 1 else Batch(0)
        self._originals = {step.name: Original.for_its_shape(step) for step in net.steps if step.named}
        self._weights: dict[str, Stored] = {}
        self._index_tables: dict[str, Sample] = {}
        self._matrices: dict[object, Sample] = {}

    def restore(self, group: Group) -> dict[ir.Value, Flow]:
        """Adds the layer and returns its outputs, or returns nothing if the nodes are not that layer's."""
        if group.kind not in CONVERTERS or group.kind in abilities.NEVER_WRITTEN:
            return {}
        if group.kind in SINKS and any(value.uses() for value in group.outputs):
            return {}
        if (flows := self._flows(group)) is None:
            return {}
        if rewritten := self._restore_permutation(group, flows) or self._restore_product(group, flows):
            return rewritten
        settings, orders = recorded_settings(group), self._orders(group, flows)
        devices: list[Device] = ["cpu", "gpu"] if self._net.device == "cpu" else ["gpu", "cpu"]
        forms = (False, True) if group.kind == "gelu" else (False,)
        for hint in self._hints(group, settings.hint_layer):
            for params in candidates(group):
                for sources, device, is_old in itertools.product(orders, devices, forms):
                    with contextlib.suppress(OnnxferryError):
                        layer = self._layer(group, params, settings)
                        if outputs := self._attempt(group, layer, sources, hint, device, as_first_release=is_old):
                            return outputs
        return {}

    def rename(self, group: Group, y: Flow, made: Sequence[Step]) -> Flow:
        """Gives the layer's name and layout to what its edited nodes became."""
        sample = y.sample.view(*sample_dims(y.dims, y.batch))
        if sample != sample.as_made or sample.step not in made or sample.step.kind == "slice":
            sample = self._net.copied(sample)
        step = sample.step
        step.name, step.named = group.name, True
        step.data_layout = abilities.layout_for(step.kind, step.params, group.data_layout)
        self._originals[group.name] = Original.for_its_shape(step)
        return replace(y, sample=sample.view(*y.dims))

    def _restore_permutation(self, group: Group, flows: dict[ir.Value, Flow]) -> dict[ir.Value, Flow]:
        """A gather that was written as a Transpose, or a reshape that was written as an Identity.

        The layer gets LBANN's shape again, and its output is viewed in the shape that the ONNX value has.
        """
        record, ops = group.main.metadata_props, [(node.domain, node.op_type) for node in group.nodes]
        table = record.get(marks.INDICES, "").split()
        is_gather = group.kind == "gather" and len(table) == 2
        is_reshape = group.kind == "reshape" and ops == [("", "Identity")] and marks.PARAMETERS in record
        if not (is_gather or is_reshape) or len(flows) != 1 or group.outputs != list(group.nodes[-1].outputs):
            return {}
        ((value, x),) = flows.items()
        settings, params, dims = recorded_settings(group), next(candidates(group), None), (x.sample.size,)
        if params is None or settings.datatype or not all(name.isprintable() for name in record.values()):
            return {}
        shape = x.dims[1:]
        if is_gather:
            if (indices := moved_indices(group.nodes, value, shape)) is None:
                return {}
            shape, step = indices.shape, Step(group.name, "gather", _as_written(params), [], [dims])
            self._net.append(step, [x.sample.view(*dims), self._index_table(table[0], table[1], indices.ravel())])
        else:
            try:
                source = LayerSource(value, dims, x.dtype, x.sample.step.kind)
                layer = self._layer(group, params, settings)
                pattern = pattern_of(layer, [source], None, "cpu", {"": self._default_dtype})
            except OnnxferryError:
                return {}
            step = Step(group.name, "reshape", _as_written(params), [], [pattern.context.dims(pattern.outputs[0])])
            self._net.append(step, [x.sample.as_made])
        step.named = step.original = True
        step.data_layout, step.frozen = abilities.layout_for(step.kind, params, group.data_layout), settings.freeze
        step.pinned_to_cpu = settings.device_allocation == "cpu" and self._net.device != "cpu"
        self._originals[group.name] = Original.for_its_shape(step)
        return {group.outputs[0]: Flow(Sample(step, (1, *shape)), (self._batch_size, *shape), x.dtype, self._batch)}

    def _restore_product(self, group: Group, flows: dict[ir.Value, Flow]) -> dict[ir.Value, Flow]:
        """A matmul that reads the matrix of a weights layer, which has no node of its own."""
        node, params = group.main, next(candidates(group), None) if group.kind == "matmul" else None
        record = node.metadata_props.get(marks.MATRIX, "")
        if not isinstance(params, messages.MatMul) or params.transpose_a or len(record.split()) != 3:
            return {}
        if (node.domain, node.op_type, group.nodes) != ("", "MatMul", [node]) or len(group.sources) != 2:
            return {}
        x, matrix = flows.get(group.sources[0]), self._known(group.sources[1])
        if x is None or not isinstance(matrix, Const) or (len(x.dims), len(matrix.shape)) != (3, 2):
            return {}
        if not matrix.dtype.numpy() == self._default_dtype == np.float32 or not record.isprintable():
            return {}
        (layer, weights, state), order = record.split(), -1 if params.transpose_b else 1
        if (key := (record, group.sources[1], order)) not in self._matrices:
            made = Stored(
                weights, lambda: matrix.floats().T if order < 0 else matrix.floats(), matrix.tensor.size, True
            )
            made.trained = state != "fixed"
            held = self._matrices[key] = self._net.held(self._shared(made), matrix.shape[::order])
            held.step.name, held.step.named, held.step.original, held.step.frozen = layer, True, True, state == "frozen"
        dims = x.dims[1], matrix.shape[1]
        step = Step(group.name, "matmul", _as_written(params), [], [dims], named=True, original=True)
        self._net.append(step, [x.sample.view(*x.dims[1:]), self._matrices[key]])
        self._originals[group.name] = Original.for_its_shape(step)
        return {node.outputs[0]: Flow(Sample(step, (1, *dims)), (self._batch_size, *dims), x.dtype, self._batch)}

    def _index_table(self, layer: str, weights: str, indices: Array) -> Sample:
        """The weights layer of a gather, made once for all the gathers that still have the same indices."""
        known = self._index_tables.get(layer)
        if known is None or not np.array_equal(known.step.weights[0].read(), indices):
            known = self._net.held(Stored(weights, lambda: indices, indices.size, trained=False), indices.shape)
            known.step.name, known.step.named, known.step.original = layer, True, True
            self._index_tables[layer] = known
        return known

    def _flows(self, group: Group) -> dict[ir.Value, Flow] | None:
        """The computed tensors that the nodes read, if each is a plain batch of samples."""
        try:
            known = {value: self._known(value) for value in group.sources}
        except OnnxferryError:
            return None
        flows = {value: x for value, x in known.items() if isinstance(x, Flow)}
        is_plain = all(x.batch == self._batch and len(x.dims) > 1 and x.dims[0] == 1 for x in flows.values())
        return flows if is_plain and not any(isinstance(x, Unknown) for x in known.values()) else None

    def _orders(self, group: Group, flows: dict[ir.Value, Flow]) -> list[Sequence[LayerSource]]:
        sources = _sources(group.kind, flows)
        count = CONVERTERS[group.kind].parents
        if count is not None:
            # Two parents are one tensor where a layer that ran in place overwrote the other.
            return list(itertools.product(sources.values(), repeat=count)) if len(sources) <= _FEW_PARENTS else []
        # The last node has them in order, if need be through the one node that scales each.
        direct = [value if value in sources else _first_input(value) for value in group.nodes[-1].inputs]
        others = itertools.permutations(sources.values()) if len(sources) <= _FEW_PARENTS else [[*sources.values()]]
        return [[sources[value] for value in direct if value in sources], *others]

    def _hints(self, group: Group, recorded: str) -> Iterator[Original | None]:
        if recorded in self._originals and group.kind != "unpooling":
            yield self._originals[recorded]
        yield None
        if group.kind == "unpooling":
            pools = [each for each in self._originals.values() if each.layer.kind == "pooling"]
            yield from (pool for pool in pools if pool.sources[0].value in group.sources and self._suits_cpu(pool))
        elif CONVERTERS[group.kind].hint and (dims := group.declared_dims):
            # A layer that only gave its shape is not in the ONNX model, so a constant takes its place.
            yield Original.for_its_shape(self._net.filled(0, dims).step)

    def _suits_cpu(self, pool: Original) -> bool:
        """Whether the layer computes the same once unpooling has moved it to the CPU."""
        return (
            not devices.device_difference(pool.step.params, None)
            or pool.step.pinned_to_cpu
            or self._net.device == "cpu"
        )

    def _attempt(
        self,
        group: Group,
        layer: Layer,
        sources: Sequence[LayerSource],
        hint: Original | None,
        device: Device,
        *,
        as_first_release: bool,
    ) -> dict[ir.Value, Flow]:
        indices = output_indices(group)
        if len(set(indices)) < len(indices) or max(indices) >= layer.output_count:
            return {}
        pattern = pattern_of(layer, sources, hint, device, self._types(group, layer), as_first_release=as_first_release)
        c, target = pattern.context, self._net.device
        parameters = [parameter.value for parameter in pattern.parameters]
        matcher = Matcher(self._known, group.nodes, parameters, (c.batch_size, self._batch_size))
        pairs = {pattern.outputs[index]: value for index, value in zip(indices, group.outputs, strict=True)}
        if not matcher.matches(pairs, pattern.operands) or len(matcher.weights) < len(parameters):
            return {}
        differs = devices.device_difference(layer.params, layer.dtype) is not None
        pinned = layer.pinned_to_cpu or group.kind in devices.CPU_ONLY or (differs and c.on_cpu)
        if devices.needs_gpu(layer.kind, layer.params) and (pinned or target != "gpu"):
            return {}
        if differs and not c.on_cpu and target != "gpu":
            return {}
        fixed = group.main.metadata_props.get(marks.FIXED_WEIGHTS, "").split()
        weights = [self._stored(each, matcher.weights[each.value], fixed) for each in pattern.parameters]
        shapes = [c.dims(value) for value in pattern.outputs]
        step = Step(layer.name, layer.kind, _as_written(layer.params), [], shapes, weights, named=True, original=True)
        step.hint, step.data_layout, step.frozen = hint.step if hint else None, layer.data_layout, layer.frozen
        step.datatype = "" if layer.dtype is None else DTYPE_NAMES[layer.dtype]
        step.pinned_to_cpu = pinned and target != "cpu"
        if hint and layer.kind == "unpooling":
            # It reads what only the CPU code of pooling records.
            hint.step.pinned_to_cpu = step.pinned_to_cpu
        flows = [(self._known(source.value), source.dims) for source in sources]
        self._net.append(step, [x.sample.view(*dims) for x, dims in flows if isinstance(x, Flow)])
        self._originals[layer.name] = Original(layer, step, sources, pattern.parameters)
        leading = sources[0].leading if sources else ()
        return {y: self._flow(pattern, step, at, leading) for at, y in zip(indices, group.outputs, strict=True)}

    def _types(self, group: Group, layer: Layer) -> dict[str, np.dtype[Any]]:
        """Weights may have another type than their layer."""
        held = {value.name: x.dtype for value in group.sources if isinstance(x := self._known(value), Const)}
        types = {name: held.get(f"{layer.name}_p{place}") for place, name in enumerate(layer.weights)}
        known = {name: dtype.numpy() for name, dtype in types.items() if dtype and dtype.numpy() in DTYPE_NAMES}
        return known | {"": self._default_dtype}

    def _layer(self, group: Group, params: Message, settings: messages.LayerMessage) -> Layer:
        layer = Layer(
            group.name,
            group.kind,
            _as_written(params),
            NOWHERE,
            is_operator=group.kind in OPERATORS,
            weights=settings.weights,
            dtype=DTYPES.get(settings.datatype),
            data_layout=abilities.layout_for(group.kind, params, group.data_layout),
            pinned_to_cpu=settings.device_allocation == "cpu",
            frozen=settings.freeze,
        )
        if (settings.datatype and layer.dtype is None) or not all(name.isprintable() for name in layer.weights):
            raise UnsupportedError("the record is damaged.")
        meanings.normalize(layer, _TODAY)
        layer.output_count = count_outputs(layer)
        return layer

    def _flow(self, pattern: LayerPattern, step: Step, index: int, leading: Dims) -> Flow:
        dims, dtype = step.shapes[index], pattern.outputs[index].dtype or ir.DataType.FLOAT
        dims = (*leading, *dims[1:]) if leading else dims
        return Flow(Sample(step, (1, *dims), index), (self._batch_size, *dims), dtype, self._batch)

    def _stored(self, parameter: LayerParameter, values: Const, fixed: list[str]) -> Stored:
        def matrix() -> Array:
            array, height, width = values.floats(), parameter.height, parameter.width
            if width == 1:
                return array
            return array.reshape(width, height).T if parameter.column_major else array.reshape(height, width)

        if (padding := cleared_embedding(parameter.layer, parameter)) is not None and values.floats()[padding].any():
            raise UnsupportedError("LBANN would clear the embedding at the padding index.")
        name = parameter.names[0]
        made = Stored(name, matrix, values.tensor.size, name not in fixed and not parameter.changes_without_optimizer)
        made.datatype = "" if parameter.dtype == self._default_dtype else DTYPE_NAMES[parameter.dtype]
        return self._shared(made)

    def _shared(self, made: Stored) -> Stored:
        """Layers share weights only if their values are still the same."""
        first = self._weights.setdefault(made.name, made)
        return first if first is made or np.array_equal(first.read(), made.read(), equal_nan=True) else made


def _sources(kind: str, flows: dict[ir.Value, Flow]) -> dict[ir.Value, LayerSource]:
    """With the dims that they have in LBANN, where `from-lbann` may have skipped a reshape."""
    made = {value: x.sample.as_made.dims for value, x in flows.items()}
    found = {leading_dims(x.dims[1:], made[value]) for value, x in flows.items()}
    is_stacked = len(found) == 1 and all(len(dims) == STACKED_RANKS.get(kind) for dims in made.values())
    leading = found.pop() if is_stacked else ()
    return {
        value: LayerSource(
            value, made[value] if leading or kind == "reshape" else x.dims[1:], x.dtype, x.sample.step.kind, leading
        )
        for value, x in flows.items()
    }


def _first_input(value: ir.Value | None) -> ir.Value | None:
    node = value.producer() if value else None
    return node.inputs[0] if node and node.inputs else None


def _as_written(params: Message) -> Message:
    """Only today's fields, with those that the reader's settled form leaves implicit."""
    params = type(params)(**{name: value for name, value in params.given().items() if params.FIELDS[name].number})
    if isinstance(params, messages.Convolution):
        return params.replace(num_dims=len(params.kernel_size))
    if isinstance(params, messages.Pooling):
        return params.replace(num_dims=len(params.pool_dims))
    return params
