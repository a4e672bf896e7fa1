"""Has an installed TensorRT parse a model and build an engine. All of this runs in the worker."""

import contextlib
import functools
import importlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxferry.errors import OnnxferryError, listed, one_line
from onnxferry.runtime.isolation import Failure

FULL, RTX = "tensorrt", "tensorrt_rtx_bindings"
_MOST_CHARACTERS = 500
# The failed condition and the place in NVIDIA's source, and the complaint that no GPU is there.
_NOISE = re.compile(
    r"^Invalid Node - .*|.*catchCudaError.*|\bIn \S+ at /\S+\d|^Assertion failed: (?:.*?: )?|^.* && \"|\"$|^false$"
    r"|\w+::\w+: Error Code \d+: |\[\S+::\d+\] Error Code \d+: ",
    re.MULTILINE,
)


class Complaint(NamedTuple):
    """One error of the parser or the builder. The builder's have only their text."""

    text: str
    node_name: str = ""
    op_type: str = ""
    #: The place in the main graph of the node, or of the one that holds it.
    node_index: int = -1


@dataclass(frozen=True)
class BuildFailure(Failure):
    complaints: tuple[Complaint, ...] = ()
    #: False if it was built for made-up sizes that the model may not take at all.
    is_certain: bool = True


def version_of(module: str) -> str:
    """Fails where TensorRT is installed but does not start, as full TensorRT does without a GPU."""
    return str(_started(module).trt.__version__)


def parse(module: str, model: str | bytes) -> BuildFailure | None:
    return _Network(module, model).failure


def build(module: str, model: str | bytes) -> BuildFailure | None:
    """An engine is built for one size of each dynamic axis. That takes a model in a file."""
    network = _Network(module, model)
    if network.failure is not None:
        return network.failure
    if not network.open_inputs:
        return network.build({})
    assert isinstance(model, str)
    failure, tried = None, []
    for feeds, runs in _sample_inputs(model):
        if (profile := network.profile_of(feeds)) not in tried:
            tried.append(profile)
            failure = network.build(feeds)
        if failure is None or runs:
            return failure
    if failure is None:
        return BuildFailure("refused", "no sizes could be made up for its inputs", is_certain=False)
    sizes = listed((f"{name} {list(shape)}" for name, (shape, _) in tried[-1].items()), 4)
    return BuildFailure("refused", f"with {sizes}: {failure.message}", "", failure.complaints, is_certain=False)


def _sample_inputs(path: str) -> Iterator[tuple[Mapping[str, Any], bool]]:
    """Inputs that fit the analysis, and then inputs on which the model is seen to run, which are dearer to find."""
    from onnxferry.io.loading import load_model
    from onnxferry.ops.registry import load_registry
    from onnxferry.proof.inputs import feeds_for, working_inputs
    from onnxferry.runtime.sessions import ort_session

    with contextlib.suppress(OnnxferryError):
        model, registry = load_model(path), load_registry()
        yield feeds_for(model, None, registry=registry), False
        with ort_session(model, registry) as session:
            feeds = working_inputs(model, registry, session).feeds
        yield feeds, True


class _Library(NamedTuple):
    trt: Any
    logger: Any
    builder: Any
    errors: list[str]


@functools.cache
def _started(module: str) -> _Library:
    trt: Any = importlib.import_module(module)
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if severity <= trt.ILogger.ERROR:
                errors.append(message)

    logger = Logger()
    if module == FULL:
        trt.init_libnvinfer_plugins(logger, "")
    return _Library(trt, logger, trt.Builder(logger), errors)


class _Network:
    def __init__(self, module: str, model: str | bytes) -> None:
        self._module, self._library = module, _started(module)
        self._network = self._library.builder.create_network(0)
        # The parser owns the weights, so it must live as long as the network.
        self._parser = parser = self._library.trt.OnnxParser(self._network, self._library.logger)
        self.failure: BuildFailure | None = None
        if not (parser.parse(model) if isinstance(model, bytes) else parser.parse_from_file(model)):
            errors = map(parser.get_error, range(parser.num_errors))
            self.failure = _failure([Complaint(e.desc(), e.node_name(), e.node_operator(), e.node()) for e in errors])

    @functools.cached_property
    def open_inputs(self) -> list[Any]:
        """Those whose sizes, or whose values as sizes, must be given for a build."""
        inputs = map(self._network.get_input, range(self._network.num_inputs))
        return [value for value in inputs if value.is_shape_tensor or -1 in list(value.shape)]

    def profile_of(self, feeds: Mapping[str, Any]) -> dict[str, tuple[tuple[int, ...], list[int] | None]]:
        profile = {}
        for value in self.open_inputs:
            array = np.asarray(feeds[value.name])
            profile[value.name] = array.shape, array.ravel().astype(int).tolist() if value.is_shape_tensor else None
        return profile

    def build(self, feeds: Mapping[str, Any]) -> BuildFailure | None:
        trt, _, builder, errors = self._library
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        config.builder_optimization_level = 0
        if self._module == RTX:
            # With a GPU generation named, none need be present.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.SM89, 0)
        for value, (shape, contents) in zip(self.open_inputs, self.profile_of(feeds).values(), strict=True):
            if contents is not None:
                profile.set_shape_input(value.name, contents, contents, contents)
            if -1 in list(value.shape):
                profile.set_shape(value.name, shape, shape, shape)
        config.add_optimization_profile(profile)
        errors.clear()
        if builder.build_serialized_network(self._network, config):
            return None
        # What follows the first error only repeats that the build has failed.
        return _failure([Complaint(text) for text in errors if _NOISE.sub("", text).strip()][:1])


def _failure(complaints: list[Complaint]) -> BuildFailure:
    texts = (one_line(_NOISE.sub("", each.text), _MOST_CHARACTERS) for each in complaints)
    tidied = [each._replace(text=text or "it has no such op") for each, text in zip(complaints, texts, strict=True)]
    tidied = tidied or [Complaint("it gives no reason")]
    return BuildFailure("refused", tidied[0].text, "", tuple(tidied))
