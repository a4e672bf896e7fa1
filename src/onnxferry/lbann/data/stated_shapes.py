"""The shapes of the readers that need no file but the prototext."""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxferry.lbann.data.image_dims import stated_dims
from onnxferry.lbann.data.unknown import UnknownShapeError
from onnxferry.lbann.model.literals import spaced_ints
from onnxferry.lbann.model.network import Dims
from onnxferry.lbann.model.reader_messages import Node2Vec, Reader


class _ImageDefaults(NamedTuple):
    side: int
    labels: int


_FIXED: dict[str, dict[str, Dims]] = {
    "mnist": {"samples": (1, 28, 28), "labels": (10,)},
    # No release hands `num_labels` to this reader.
    "cifar10": {"samples": (3, 32, 32), "labels": (10,)},
    "mnist_siamese": {"samples": (2, 28, 28), "labels": (2,)},
    "moving_mnist": {"samples": (7, 3, 40, 40), "labels": (19,)},
}
IMAGE_FILE_READERS = {
    "imagenet": _ImageDefaults(256, 1000),
    "multi_images": _ImageDefaults(28, 2),
    "triplet": _ImageDefaults(110, 20),
    "multihead_siamese": _ImageDefaults(110, 20),
}


def not_delivered(reader: Reader, field: str) -> UnknownShapeError:
    return UnknownShapeError(f"the {reader.name} reader delivers no {field}")


def images_per_sample(reader: Reader) -> int:
    """How many images an image-file reader stacks along the channel axis."""
    if reader.name == "multi_images":
        return reader.num_image_srcs or 1
    return {"imagenet": 1, "triplet": 3}.get(reader.name, reader.num_image_srcs)


def _fixed(reader: Reader, field: str) -> Dims:
    if field not in _FIXED[reader.name]:
        raise not_delivered(reader, field)
    return _FIXED[reader.name][field]


def _image_files(reader: Reader, field: str) -> Dims:
    defaults = IMAGE_FILE_READERS[reader.name]
    if field == "labels":
        return (reader.num_labels or defaults.labels,)
    if field == "responses":
        raise not_delivered(reader, field)
    channels, height, width = stated_dims(reader)
    if height == width == 0:
        height = width = defaults.side
    return (images_per_sample(reader) * (channels or 3), height, width)


def _synthetic(reader: Reader, field: str) -> Dims:
    if field == "samples":
        return _listed_dims(reader.synth_dimensions, "synth_dimensions")
    if field == "labels" and reader.num_labels:
        return (reader.num_labels,)
    if field == "responses" and not reader.num_labels:
        return (math.prod(_listed_dims(reader.synth_response_dimensions, "synth_response_dimensions")),)
    cause = "has num_labels, so it" if reader.num_labels else "has no num_labels, so it"
    raise UnknownShapeError(f"the synthetic reader {cause} delivers no {field}")


def _listed_dims(text: str, name: str) -> Dims:
    try:
        dims = tuple(spaced_ints(text))
    except ValueError:
        dims = ()
    if not dims or min(dims) < 1:
        raise UnknownShapeError(f"the synthetic reader's {name} is {text[:60]!r}, not a list of sizes")
    return dims


def _node2vec(reader: Reader, field: str) -> Dims:
    if field == "responses":
        raise not_delivered(reader, field)
    walk = reader.node2vec or Node2Vec()
    return (walk.walk_length + walk.num_negative_samples,) if field == "samples" else (1,)


STATED_SHAPES: dict[str, Callable[[Reader, str], Dims]] = {
    **dict.fromkeys(_FIXED, _fixed),
    **dict.fromkeys(IMAGE_FILE_READERS, _image_files),
    "synthetic": _synthetic,
    "node2vec": _node2vec,
}
