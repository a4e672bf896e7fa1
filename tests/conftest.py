import importlib.util
from dataclasses import dataclass

import pytest

from onnxferry.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def ferry(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def _tensorrt_table(monkeypatch):
    """An installed TensorRT is asked only by the tests that say so."""
    monkeypatch.setenv("ONNXFERRY_TENSORRT", "table")


@pytest.fixture
def builder(monkeypatch):
    """Has NVIDIA's TensorRT for RTX answer from here on."""
    if importlib.util.find_spec("tensorrt_rtx_bindings") is None:
        pytest.skip("the extra `tensorrt` is not installed")
    monkeypatch.delenv("ONNXFERRY_TENSORRT")
