"""Imports TensorFlow without its start-up messages, or says how to install it."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxferry.collector import import_unscanned
from onnxferry.data import Array
from onnxferry.errors import MissingExtraError, UnsupportedError
from onnxferry.io.files import uninterrupted
from onnxferry.logs import silenced

#: A tf.Tensor. TensorFlow has no type annotations.
TfTensor: TypeAlias = Any

_STDERR = 2
# Tracing and saving take about 40 of Python's frames for each level of nested control flow.
_FRAMES = 10_000
# TensorFlow calls these stateless. Computed now, they would copy this machine's files into the model.
_READING_FILES = ("ReadFile", "MatchingFiles", "GenerateVocabRemapping")


@contextmanager
def working() -> Iterator[None]:
    """Holds TensorFlow's log back, and leaves it room for deeply nested graphs."""
    frames = sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, _FRAMES))
    try:
        with silenced("tensorflow", "absl"):
            yield
    finally:
        sys.setrecursionlimit(frames)


def cause_of(error: Exception) -> str:
    """The gist of one of TensorFlow's errors, without its stack and its dump of the node."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines()]
    noise = ("[[", 'File "', "Graph execution error", "Detected at node", "<stack traces", "===", "tensorflow/")
    gist = " ".join(line for line in lines if line and not line.startswith(noise))
    for mark in (" for '{{node", " for `{{node", " [Op:", " with input shapes"):
        gist = gist.partition(mark)[0]
    return gist[:300].rstrip(". ") + "."


def execute(op: Any, tensors: Sequence[TfTensor]) -> list[TfTensor]:
    """Runs the kernel of an op in a graph. tf.raw_ops would not do, since it renames some inputs and attributes."""
    from tensorflow.python.eager import context, execute

    attributes = []
    for each in op.op_def.attr:
        value = op.get_attr(each.name)
        attributes += [each.name, tf.TensorShape(value) if each.type == "shape" else value]
    return list(execute.execute(op.type.encode(), len(op.outputs), list(tensors), tuple(attributes), context.context()))


def folded(op: Any, arrays: Sequence[Array]) -> list[Array] | None:
    """The outputs of an op in a graph for these inputs, if they are plain arrays and the same in every run."""
    if not arrays or op.op_def.is_stateful or op.type in _READING_FILES:
        return None
    if any(x.dtype in (tf.variant, tf.resource) or x.dtype.is_quantized for x in [*op.inputs, *op.outputs]):
        return None
    if any("func" in each.type for each in op.op_def.attr):
        return None
    try:
        with tf.init_scope():
            pairs = zip(arrays, (x.dtype.base_dtype for x in op.inputs), strict=True)
            given = [tf.constant(array.astype(dtype.as_numpy_dtype, copy=False), dtype) for array, dtype in pairs]
            return [np.asarray(y.numpy(), y.dtype.as_numpy_dtype) for y in execute(op, given)]
    except tf.errors.OpError:
        # The op may lie in a branch that no run takes.
        return None


def _import() -> Any:
    # TensorFlow swallows a Ctrl-C during its import.
    with uninterrupted(), ExitStack() as stack:
        if "tensorflow" not in sys.modules and os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0":
            stack.enter_context(_standard_error_closed())
        try:
            return import_unscanned("tensorflow")
        except ImportError as error:
            if error.name == "tensorflow":
                raise MissingExtraError("TensorFlow") from error
            raise UnsupportedError(f"TensorFlow is installed, but fails to load: {cause_of(error)}") from error


@contextmanager
def _standard_error_closed() -> Iterator[None]:
    """Some of the messages are written before TensorFlow reads its log level."""
    sys.stderr.flush()
    saved = os.dup(_STDERR)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        os.dup2(saved, _STDERR)
        os.close(saved)


tf: Any = _import()
