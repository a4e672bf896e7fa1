"""Runs a signature of a SavedModel for the proof, with its state as inputs and outputs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnxferry.data import Data
from onnxferry.errors import RunError
from onnxferry.graph.tensors import decoded
from onnxferry.ops.registry import Registry
from onnxferry.runtime.remote import Side, Values
from onnxferry.runtime.sessions import Session
from onnxferry.tensorflow.from_tf.conversion import State
from onnxferry.tensorflow.library import cause_of, tf, working


def signature_side(folder: Path, signature: str, states: Sequence[State]) -> Side:
    """The keys of the signature are the names of the inputs and outputs."""
    return Side("TensorFlow", folder, functools.partial(_open, signature, tuple(states)))


@contextmanager
def _open(signature: str, states: Sequence[State], folder: Path, registry: Registry) -> Iterator[Session]:
    with working():
        loaded: Any = tf.saved_model.load(str(folder))
    function = loaded.signatures[signature]
    handles = {state: function.captured_inputs[state.capture] for state in states}

    def read(state: State) -> Any:
        return tf.raw_ops.ReadVariableOp(resource=handles[state], dtype=state.dtype)

    saved = {state: read(state).numpy() for state in states}

    def argument(spec: Any, feeds: Mapping[str, Data]) -> Any:
        return tf.constant(feeds[spec.name], spec.dtype)

    def run(feeds: Mapping[str, Data]) -> Values:
        try:
            with working():
                for state, handle in handles.items():
                    value = tf.constant(feeds.get(state.input, saved[state]), state.dtype)
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
                args, kwargs = tf.nest.map_structure(lambda x: argument(x, feeds), function.structured_input_signature)
                results = function(*args, **kwargs) | {state.output: read(state) for state in states}
        except (tf.errors.OpError, TypeError, ValueError) as error:
            raise RunError(f"TensorFlow cannot run the model: {cause_of(error)}") from error
        return {name: decoded(np.asarray(y.numpy(), y.dtype.as_numpy_dtype)) for name, y in results.items()}

    yield run
