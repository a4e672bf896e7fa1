"""The process in which runtimes load and run models, so that a crash or a hang costs that process alone.

It is run as a script and imports only what a request needs. Each request is the name of a
function here and its arguments. Each answer is whether the function returned, and its result or its error's text.
"""

import importlib
import os
import pickle
import sys
import tempfile
from typing import Any

_FATAL_ONLY = 4


def ort_load(model: str | bytes, provider: str, optimize: bool) -> None:
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=[provider], enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} does not start")


def ort_run(model: bytes) -> None:
    """Runs a model without inputs on the CPU."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, {})


def tensorrt_version() -> str:
    """Fails where TensorRT is installed but has no GPU to use."""
    import tensorrt

    tensorrt.Builder(tensorrt.Logger(tensorrt.Logger.INTERNAL_ERROR))
    return str(tensorrt.__version__)


def tensorrt_parse(model: str | bytes) -> None:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.INTERNAL_ERROR)
    tensorrt.init_libnvinfer_plugins(logger, "")
    builder = tensorrt.Builder(logger)
    # Before version 10 the parser needs this flag. Later it means nothing, and then it is gone.
    flag = getattr(tensorrt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = tensorrt.OnnxParser(network, logger)
    if not (parser.parse(model) if isinstance(model, bytes) else parser.parse_from_file(model)):
        raise RuntimeError("; ".join(parser.get_error(place).desc() for place in range(parser.num_errors)))


def call(search_path: list[str], scratch: str, module: str, function: str, *arguments: Any) -> Any:
    """Calls any function. The asker removes `scratch`, even if this process is ended."""
    sys.path[:], tempfile.tempdir = search_path, scratch
    return getattr(importlib.import_module(module), function)(*arguments)


def main() -> None:
    # Whatever a runtime prints must stay out of the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        name, arguments = pickle.load(requests)
        try:
            answer: tuple[bool, Any] = True, globals()[name](*arguments)
        except Exception as error:
            answer = False, " ".join(str(error).split()) or type(error).__name__
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main()
