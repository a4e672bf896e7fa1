"""Every command meets the same bad inputs with a clear message, and loses nothing."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import onnxferry
from onnxferry.io import files
from tests.onnx_models import CASES

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
MLP = CASES / "plain" / "mlp_broadcast" / "model.onnx"
LOOPS = CASES / "control" / "loop_zero_iterations" / "model.onnx"


@dataclass(frozen=True)
class Command:
    model: Path | None
    flags: tuple = ()
    # The output's suffix: empty for a folder, and None if it writes nothing.
    output: str | None = ".onnx"


COMMANDS = {
    "from-lbann": Command(DIGITS / "experiment.prototext", ("--weights", DIGITS / "weights")),
    "to-lbann": Command(MLP, output=""),
    "to-tf": Command(MLP, output=""),
    "from-tf": Command(None),
    "check": Command(MLP, output=None),
    "adapt": Command(MLP, ("--target", "ort-cpu")),
    "run": Command(MLP, output=".npz"),
    "view": Command(MLP, output=".html"),
    "extract": Command(LOOPS, ("loop_by_count/body",)),
    "trace": Command(MLP, output=".npz"),
}
WRITERS = [name for name, command in COMMANDS.items() if command.output is not None]


@pytest.fixture(scope="module")
def keras_file(tmp_path_factory):
    import keras

    path = tmp_path_factory.mktemp("keras") / "model.keras"
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]).save(path)
    return path


@pytest.fixture
def attempt(ferry, tmp_path, request):
    """Runs a command in a folder with spaces and accents, by default on a sound model."""
    (folder := tmp_path / "mes modèles").mkdir()

    class Attempt:
        def __init__(self, name):
            self.name, self.command = name, COMMANDS[name]
            source = self.command.model or request.getfixturevalue("keras_file")
            self.model = Path(shutil.copyfile(source, folder / f"entrée 1{source.suffix}"))
            self.out = folder / f"sortie é{self.command.output or ''}"

        def run(self):
            out = () if self.command.output is None else ("-o", self.out)
            return ferry(self.name, self.model, *self.command.flags, *out)

        def fails(self, status=1):
            before = contents(tmp_path)
            outcome = self.run()
            assert outcome.status == status, outcome
            assert outcome.err.splitlines()[-1].startswith("error: "), outcome.err
            assert "internal error" not in outcome.err
            assert contents(tmp_path) == before
            return outcome.err

    return Attempt


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


SPOILERS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "folder": lambda path: path.unlink() or path.mkdir(),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "arrays": lambda path: shutil.copyfile(DIGITS / "inputs.npz", path),
    "web page": lambda path: path.write_text("<html><body>404 Not Found</body></html>\n"),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", COMMANDS)
def test_an_unusable_model_is_named(name, spoiler, attempt):
    trial = attempt(name)
    SPOILERS[spoiler](trial.model)
    assert trial.model.name in trial.fails()


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_that_cannot_be_written_is_named(name, attempt):
    trial = attempt(name)
    # Not even root can write to /proc.
    for parent in (trial.out.parent / "nowhere", trial.model, Path("/proc")):
        trial.out = parent / trial.out.name
        assert trial.out.name in trial.fails()


@pytest.mark.parametrize("name", WRITERS)
def test_other_files_are_never_replaced(name, attempt):
    trial = attempt(name)
    trial.out.mkdir()
    (trial.out / "thesis.tex").write_text("Chapter 1")
    assert trial.out.name in trial.fails()
    trial.out = trial.out.with_name(f"link{trial.command.output}")
    trial.out.symlink_to(trial.model)
    assert trial.out.name in trial.fails()


@pytest.mark.parametrize("name", WRITERS)
def test_an_earlier_output_is_replaced_unless_interrupted(name, attempt, monkeypatch):
    trial = attempt(name)
    for _ in range(2):
        outcome = trial.run()
        assert outcome.status == 0, outcome.err

    def interrupt():
        raise KeyboardInterrupt

    # The last moment before the new output takes the old one's place.
    monkeypatch.setattr(files, "uninterrupted", interrupt)
    assert "interrupted" in trial.fails(130)


@pytest.mark.parametrize("name", ["to_lbann", "to_tensorflow", "check", "adapt", "run", "view", "extract", "trace"])
def test_functions_refuse_what_is_no_model(name, tmp_path):
    further = {"to_lbann": [tmp_path / "out"], "to_tensorflow": [tmp_path / "out"], "adapt": ["onnx"], "extract": ["a"]}
    with pytest.raises(onnxferry.OnnxferryError, match="a path, a ModelProto"):
        getattr(onnxferry, name)(MLP.read_bytes(), *further.get(name, ()))
