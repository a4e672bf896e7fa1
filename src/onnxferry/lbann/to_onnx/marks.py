"""What a converted model remembers of its layers, so that `to-lbann` can bring them back."""

from onnxferry.graph.exported_names import LBANN_ATTRIBUTES
from onnxferry.lbann.model.layer_messages import LayerMessage
from onnxferry.lbann.model.network import DTYPE_NAMES, Layer, Network
from onnxferry.lbann.model.schema import Empty, Message
from onnxferry.lbann.model.writing import inline_text

# On every node of a layer.
KIND, LAYOUT = LBANN_ATTRIBUTES
# On a layer's main node, unless empty: fields as a model file has them, and the weights that have no optimizer.
PARAMETERS, SETTINGS, FIXED_WEIGHTS = "lbannParameters", "lbannSettings", "lbannFixedWeights"
# On the Transpose that stands for a gather: the weights layer that held the indices, and its weights.
INDICES = "lbannIndices"
# On a MatMul that reads a weights layer's matrix itself: that layer, its weights, and trained, frozen or fixed.
MATRIX = "lbannMatrix"
# On a graph input.
DATA_FIELD = "lbannDataField"
# On the model.
DEVICE = "lbann.device"


class MarkWriter:
    """Writes the marks of main nodes."""

    def __init__(self, network: Network) -> None:
        self._network = network
        # Layers with the same parameters share one message.
        self._texts: dict[int, str] = {}

    def record(self, layer: Layer, marks: dict[str, str]) -> None:
        if type(layer.params) is not Empty and (text := self._text(layer.params)):
            marks[PARAMETERS] = text
        if layer.weights or layer.hint or layer.frozen or layer.pinned_to_cpu or layer.dtype is not None:
            settings = LayerMessage(
                weights=layer.weights,
                hint_layer=layer.hint,
                freeze=layer.frozen,
                device_allocation="cpu" if layer.pinned_to_cpu else None,
                datatype=None if layer.dtype is None else DTYPE_NAMES[layer.dtype],
            )
            marks[SETTINGS] = inline_text(settings)
            if fixed := [name for name in layer.weights if not self._network.weights[name].has_optimizer]:
                marks[FIXED_WEIGHTS] = " ".join(fixed)

    def _text(self, params: Message) -> str:
        if id(params) not in self._texts:
            self._texts[id(params)] = inline_text(params)
        return self._texts[id(params)]
