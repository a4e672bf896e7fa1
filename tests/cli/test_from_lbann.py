import os
import pty
import shutil
import subprocess
import sys

import pytest

from tests.lbann.models import layer, write_model
from tests.lbann.recordings import DIGITS


def test_the_summary_and_the_example(tmp_path, ferry):
    out = tmp_path / "chiffres lus é.onnx"
    outcome = ferry("from-lbann", DIGITS, "-o", out)
    assert (outcome.status, outcome.err) == (0, "")
    parameters = (8 * 9 + 4 * 8) + (16 * 8 * 9 + 4 * 16) + (16 * 7 * 7 * 32 + 32) + (32 * 10 + 10)
    for fact in (
        "image_0  float32[batch, 1, 28, 28]",
        "probabilities_0",
        f"{parameters:,}",
        "epoch.4.step.320",
        "--output",
        "device: gpu (assumed; no layer here depends on it)",
    ):
        assert fact in outcome.out
    shown = subprocess.run([sys.executable, DIGITS / "classify.py", out], capture_output=True, text=True, check=True)
    assert "49 of 50 right" in shown.stdout


def test_the_same_input_gives_the_same_bytes_from_any_folder(tmp_path, ferry):
    copy = shutil.copytree(DIGITS, tmp_path / "copy")
    ferry("from-lbann", DIGITS, "-o", tmp_path / "a.onnx")
    command = [sys.executable, "-m", "onnxferry", "from-lbann", ".", "-o", "../b.onnx"]
    subprocess.run(command, cwd=copy, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


@pytest.mark.parametrize("pattern", ["experiment.prototext", "**/*epoch_end*/*/fc3_linearity_weights.bin"])
def test_the_output_never_replaces_an_input(pattern, tmp_path, ferry):
    (victim,) = shutil.copytree(DIGITS, tmp_path / "run").glob(pattern)
    before = victim.read_bytes()
    outcome = ferry("from-lbann", tmp_path / "run", "-o", victim)
    assert (outcome.status, "would replace an input" in outcome.err, victim.read_bytes()) == (1, True, before)


@pytest.mark.parametrize(
    ("model", "out", "message"),
    [("absent", "out.onnx", "no such file"), (DIGITS, "absent/out.onnx", "does not exist"), (DIGITS, ".", "a folder")],
)
def test_bad_paths(model, out, message, tmp_path, ferry):
    outcome = ferry("from-lbann", tmp_path / model, "-o", tmp_path / out)
    assert (outcome.status, message in outcome.err, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize(
    "flags",
    [
        ["--input", "x=3,0"],
        ["--input", "3,4"],
        ["--input", "x=1", "--input", "x=2"],
        ["--device", "tpu"],
        ["--lbann-version", "2"],
        ["--tolerance", "nan"],
        ["--no-weights", "--weights", "w"],
    ],
)
def test_a_wrong_command_line_exits_with_2(flags, tmp_path, ferry):
    assert ferry("from-lbann", DIGITS, "-o", tmp_path / "out.onnx", *flags).status == 2


def test_a_refusal_is_one_clean_line_and_debug_shows_more(tmp_path, ferry):
    command = (
        "from-lbann",
        write_model(tmp_path, layer("a", "", 'input { target_mode: "\\033[2J" }')),
        "-o",
        tmp_path / "o",
    )
    outcome = ferry(*command)
    assert (outcome.status, outcome.out, outcome.err.count("\n"), "\x1b" in outcome.err) == (1, "", 1, False)
    with pytest.raises(Exception, match="unknown target_mode"):
        ferry(*command, "--debug")


def test_help_loads_nothing_heavy():
    code = "import sys, onnxferry.cli as c; c.build_parser(); print({'numpy', 'onnx', 'rich'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_long_work_shows_a_bar_on_a_terminal():
    code = """if True:
        import time
        from onnxferry import progress
        from onnxferry.cli import terminal
        terminal._BAR_DELAY_SECONDS = 0
        with terminal.attached(), progress.task("Writing [x]", 4) as advance:
            advance(1)
            time.sleep(1)
    """
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 100_000).decode()
    assert "Writing [x]" in shown
    assert "25%" in shown
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""
