import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxferry
from tests.onnx_models import saved
from tests.proof.support import model, op, proof_of

PLAIN = "(float[2] x) => (float[2] y) { y = lab.F(x) }"
ENDLESS = """(float[N] x) => (float[N] y) <bool yes = {1}> {
    start = Gather(table, zeros)  sum = Add(x, start)
    y = Loop(, yes, sum) <body = b (int64 i, bool c, float[N] old) => (bool g, float[N] new) {
        g = Identity(c)  new = Neg(old) }> }"""


def test_the_time_limit_holds_for_an_op_object():
    proof = proof_of(PLAIN, op(lambda x: time.sleep(600), lambda b, x: b.Neg(x)), timeout=8)
    assert "hung: no answer after 8 seconds" in str(proof)


def test_a_crash_is_a_message_and_the_next_run_works():
    with pytest.raises(onnxferry.RunError, match="crashed"):
        onnxferry.run(model(PLAIN), {"x": [1, 2]}, runtime="reference", ops=op(lambda x: os.abort(), lambda b, x: x))
    assert onnxferry.run(model(PLAIN), {"x": [1, 2]}, ops=op(np.negative, lambda b, x: b.Neg(x)))["y"].tolist() == [
        -1,
        -2,
    ]


def wait_until(condition):
    end = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("sent", "status", "is_forked"),
    [(signal.SIGINT, 130, True), (signal.SIGHUP, 130, False), (signal.SIGKILL, -9, True), (signal.SIGKILL, -9, False)],
)
def test_the_worker_ends_with_its_command_inside_a_loop(sent, status, is_forked, tmp_path):
    endless = model(ENDLESS)
    # A large weight makes the worker write the model to a file, which shows how far it has come.
    weights = {"table": np.ones(2**20, np.float32), "zeros": np.int64([0])}
    endless.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    path = saved(endless, tmp_path / "m.onnx")
    code = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "" if is_forked else "import onnxruntime\n"
    code += "from onnxferry.cli import main; sys.exit(main())"
    (scratch := tmp_path / "scratch").mkdir()
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(
        [sys.executable, "-c", code, "run", path], env=environment, stderr=subprocess.PIPE
    ) as command:
        try:
            # The worker has written the model for ONNX Runtime.
            wait_until(lambda: list(scratch.glob("onnxferry-*/onnxferry-*/model.onnx")))
            (worker,) = Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text().split()
            time.sleep(0.3)
            command.send_signal(sent)
            assert command.wait(30) == status
        finally:
            command.kill()
    wait_until(lambda: not is_running(worker))


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="nothing is overwritten")
def test_an_overwritten_onnxruntime_gpu_is_reported_once(tmp_path):
    (record := tmp_path / "onnxruntime_gpu-1.2.3.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: onnxruntime-gpu\nVersion: 1.2.3\n")
    path = saved(model("(float[2] x) => (float[2] y) { y = Neg(x) }"), tmp_path / "m.onnx")
    code = f"""import sys, onnxferry.runtime.isolation
sys.path.insert(0, {str(tmp_path)!r})
for _ in range(2):
    onnxferry.run({str(path)!r})
    onnxferry.runtime.isolation.stop()"""
    told = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert told.count("pip install onnxruntime-gpu==1.2.3") == 1
