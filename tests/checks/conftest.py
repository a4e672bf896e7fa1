import sys
import textwrap

import pytest

from onnxferry.api.targets import TARGETS
from onnxferry.graph import scopes
from onnxferry.graph.diagnostics import Diagnostic
from onnxferry.runtime import isolation
from onnxferry.targets import tensorrt
from onnxferry.targets.converted import Converted

# Stands in for full TensorRT, which needs a GPU. What its parser does depends on the ops that the model has.
FAKE_TENSORRT = """
    import os, time
    from unittest.mock import Mock
    __version__ = "99.1"
    class ILogger: pass
    def Builder(logger): return Mock(**{"create_network.return_value.num_inputs": 0})
    def init_libnvinfer_plugins(logger, namespace): pass
    class OnnxParser:
        num_errors = 1
        def __init__(self, network, logger): pass
        def parse_from_file(self, path): return self.parse(open(path, "rb").read())
        def parse(self, data):
            print("noise")
            if b"Asinh" in data: os.abort()
            if b"Acosh" in data: time.sleep(60)
            return b"Atanh" not in data
        def get_error(self, place):
            return Mock(desc=lambda: "no importer", node_name=lambda: "", node_operator=lambda: "Atanh", node=lambda: 1)
"""


@pytest.fixture
def fake_tensorrt(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text(textwrap.dedent(FAKE_TENSORRT))
    monkeypatch.delenv("ONNXFERRY_TENSORRT")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    isolation.stop()
    tensorrt.installed_version.cache_clear()
    yield
    isolation.stop()
    tensorrt.installed_version.cache_clear()


@pytest.fixture
def fake_converter(monkeypatch):
    def unsupported(model, registry):
        refused = [
            Diagnostic(node, "there is no such layer")
            for node in scopes.nodes(model)
            if node.op_type in ("Erf", "Softsign", "SequenceConstruct")
        ]
        return refused + [Diagnostic(None, "it has too many inputs")] * (len(model.graph.inputs) > 2)

    monkeypatch.setitem(TARGETS, "lbann", lambda: Converted("lbann", "LBANN", unsupported, has_sequences=False))
