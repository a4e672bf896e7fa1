import gc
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
        gc.unfreeze()
        return Outcome(status, *capsys.readouterr())

    return run
