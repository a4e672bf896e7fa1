"""Opens a model or a converted file in the worker, and runs it there."""

import functools
import itertools
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxferry.data import Data
from onnxferry.errors import InputError
from onnxferry.graph.labels import label, set_label
from onnxferry.io.loading import load_model
from onnxferry.io.saving import save_model
from onnxferry.onnx_runtime import ORT
from onnxferry.ops.definition import Op
from onnxferry.ops.plugins import OpSource
from onnxferry.ops.registry import Registry, load_registry
from onnxferry.runtime import isolation
from onnxferry.runtime.mixed import mixed_session
from onnxferry.runtime.sessions import ort_session

Values = dict[str, Data]
Adapter = Callable[[Values], Values]
#: Takes a side's source and the custom ops, and gives a `Session`.
Opener = Callable[[Any, Registry], AbstractContextManager[Callable[..., Any]]]

REFERENCE = f"{ORT} with onnx's reference evaluator"


@dataclass(frozen=True)
class Side:
    """Something that can be run: an ONNX model, or a file or folder of another format."""

    #: As messages name it, such as "TensorFlow".
    runtime: str
    source: ir.Model | Path
    #: Is called in the worker, so it is a module's top-level function, or a `functools.partial` of one.
    open: Opener
    #: Turns the inputs that it is given into its own, where their names or layouts differ. Is called here.
    own_inputs: Adapter | None = None
    #: Turns its own outputs into those that are expected of it.
    usual_outputs: Adapter | None = None
    #: What stands in for it if its runtime does not take it.
    fallback: "Side | None" = None

    @staticmethod
    def onnx(*models: ir.Model | Path, only_ort: bool = False, own_inputs: Adapter | None = None) -> "Side":
        """The first of these forms of one model that ONNX Runtime takes, or else `mixed_session`.

        A custom op runs on a kernel wherever it has one, since a conversion puts its body on the other side.
        """
        openers: dict[str, Opener] = {ORT: functools.partial(ort_session, kernels_first=True)}
        if not only_ort:
            openers[REFERENCE] = mixed_session
        side = None
        for runtime, model in reversed(list(itertools.product(openers, models))):
            side = Side(runtime, model, openers[runtime], own_inputs, fallback=side)
        assert side is not None
        return side

    def with_models(self, change: Callable[[ir.Model], ir.Model]) -> "Side":
        """With other models in place of those that it and its fallbacks run."""
        source = change(self.source) if isinstance(self.source, ir.Model) else self.source
        return replace(self, source=source, fallback=self.fallback and self.fallback.with_models(change))

    def adapted(self, own_inputs: Adapter | None, usual_outputs: Adapter | None) -> "Side":
        """With these in place of its own and those of its fallbacks."""
        fallback = self.fallback and self.fallback.adapted(own_inputs, usual_outputs)
        return replace(self, own_inputs=own_inputs, usual_outputs=usual_outputs, fallback=fallback)

    def opened_by(self, wrapper: Callable[..., AbstractContextManager[Any]], runtime: str | None = None) -> "Side":
        """`wrapper` opens it and its fallbacks. It gets the `open` of each before the usual arguments."""
        fallback = self.fallback and self.fallback.opened_by(wrapper, runtime)
        opener = functools.partial(wrapper, self.open)
        return replace(self, runtime=runtime or self.runtime, open=opener, fallback=fallback)

    def with_fallbacks(self) -> list["Side"]:
        return [self, *(self.fallback.with_fallbacks() if self.fallback else ())]


class RemoteSession(isolation.WorkerSession):
    """A side's `Session` in the worker. An ONNX model gets there by way of a file."""

    def __init__(self, side: Side, ops: OpSource | Iterable[OpSource] = ()) -> None:
        super().__init__(side.runtime, _opened)
        self.side, self._ops = side, op_sources(ops)
        self._folder: str | None = None

    def open(self) -> None:
        if self.is_open:
            return
        source, name = self.side.source, None
        if isinstance(source, ir.Model):
            self._folder, name = tempfile.mkdtemp(dir=isolation.current().scratch), label(source)
            source = save_model(source, Path(self._folder, "model.onnx"), check=False, external_data=True)[0]
        self._arguments = self.side.open, source, name, _packed(self._ops)
        super().open()

    def __call__(self, feeds: Mapping[str, Data]) -> Values:
        self.open()
        results: Values = self.ask(self.side.own_inputs(dict(feeds)) if self.side.own_inputs else dict(feeds))
        return self.side.usual_outputs(results) if self.side.usual_outputs else results

    def close(self) -> None:
        super().close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None


def op_sources(ops: OpSource | Iterable[OpSource]) -> list[OpSource]:
    """The `ops` of a public function as a list, which can be read more than once."""
    return [ops] if isinstance(ops, Op | str | os.PathLike) else list(ops)


def _packed(ops: Sequence[OpSource]) -> bytes:
    """Files go by name. An `Op` goes with its functions, since the worker may be unable to import them."""
    objects = [op for op in ops if isinstance(op, Op)]
    if not objects:
        return pickle.dumps(ops)
    import cloudpickle

    names = {getattr(function, "__module__", None) for op in objects for function in vars(op).values()}
    modules = [sys.modules[name] for name in names if name in sys.modules and not _is_importable(name)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        packed: bytes = cloudpickle.dumps(ops)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"an Op that was passed as an object cannot be sent to the process that runs models: {error}. "
            "Define it in a Python file, and pass that file."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return packed


def _is_importable(module: str) -> bool:
    package = module.partition(".")[0]
    return package in (*sys.stdlib_module_names, "onnxferry") or PathFinder.find_spec(package) is not None


def _opened(opener: Opener, source: Path, model_name: str | None, ops: bytes) -> AbstractContextManager[Any]:
    """`model_name` is given for an ONNX model."""
    given: ir.Model | Path = source
    if model_name is not None:
        given = load_model(source)
        set_label(given, model_name)
    return opener(given, load_registry(pickle.loads(ops)))
