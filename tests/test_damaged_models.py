"""A damaged or outsized model gets a message from every command, and never an internal error."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxferry
from tests.onnx_models import CASES, parse

COMMANDS = {
    "check": lambda path, out: onnxferry.check(path, "onnx"),
    "adapt": lambda path, out: onnxferry.adapt(path, "tensorrt", compare=False),
    "adapt --opset": lambda path, out: onnxferry.adapt(path, "onnx", opset=13, compare=False),
    "run": lambda path, out: onnxferry.run(path, runtime="reference"),
    "trace": lambda path, out: onnxferry.trace(path, max_iterations=50),
    "extract": lambda path, out: onnxferry.extract(path, end=[first_output(path)], max_iterations=50),
    "view": lambda path, out: onnxferry.view(path, out=out / "view.html"),
    "to-lbann": lambda path, out: onnxferry.to_lbann(path, out / "experiment"),
    "to-tf": lambda path, out: onnxferry.to_tensorflow(path, out / "saved", compare=False),
}
# None has a Loop, which damage could make endless for `run`.
WITHOUT_LOOPS = ["control/three_nested_ifs", "control/scan_two_directions", "plain/mlp_broadcast", "custom/fused_conv"]
WITH_LOOPS = ["control/loop_in_loop_outer_initializers", "sequence/torch_append_and_stack", "sequence/sequence_map"]
WITH_FUNCTIONS = """
g (float[2, 3] x) => (float[2, 3] y) { a = local.Soft <along = 1> (x)  y = local.Soft <along = 0> (a) }
<domain: "local", opset_import: ["": 11]>
Soft <along> (p) => (q) { m = ReduceMean <axes = [0]> (p)  d = Sub(p, m)  q = Softmax <axis: int = @along> (d) }
"""


def first_output(path):
    return next((value.name for value in onnx.load(path).graph.output), "")


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for inner in value if field.is_repeated else [value]:
                yield from messages_in(inner)


def damage(model, draw):
    """Drops, repeats or changes one field of one of the model's messages."""
    messages = [message for message in messages_in(model) if message.ListFields()]
    kind = draw.choice(sorted({type(message).__name__ for message in messages}) + ["NodeProto"] * 6)
    message = draw.choice([message for message in messages if type(message).__name__ == kind] or messages)
    field, value = draw.choice(message.ListFields())
    nodes = [node for node in messages if isinstance(node, onnx.NodeProto)]
    names = ["", "nothing", *(name for node in nodes for name in node.output)]
    words = {"op_type": ["If", "Loop", "Scan", "Constant", "Split", "Reshape", "Gemm", "SequenceMap", "Cast", ""]}
    others = words.get(field.name, names) if field.type == field.TYPE_STRING else [-1, 0, 1, 2, 7, 9, 99]
    is_plain = field.type in (field.TYPE_STRING, field.TYPE_INT32, field.TYPE_INT64, field.TYPE_ENUM)
    if field.is_repeated:
        place, action = draw.randrange(len(value)), draw.randrange(3)
        if action == 0:
            value.append(value[place])
        elif action == 1 and is_plain:
            value[place] = draw.choice(others)
        else:
            del value[place]
    elif is_plain and draw.random() < 0.8:
        with contextlib.suppress(ValueError):
            setattr(message, field.name, draw.choice(others))
    else:
        message.ClearField(field.name)


def damaged(seed, command):
    draw = random.Random(seed)
    name = draw.choice([None, *WITHOUT_LOOPS, *(WITH_LOOPS if command != "run" else ())])
    model = parse(WITH_FUNCTIONS, 11, local=1) if name is None else onnx.load(CASES / name / "model.onnx")
    for _ in range(draw.choice([1, 1, 2])):
        damage(model, draw)
    return model


@pytest.mark.parametrize("command", COMMANDS)
def test_a_damaged_model_works_or_is_refused(command, tmp_path):
    refused = 0
    for seed in range(20 if command == "to-tf" else 60):
        onnx.save(damaged(seed, command), tmp_path / "model.onnx")
        try:
            result = COMMANDS[command](tmp_path / "model.onnx", tmp_path)
        except onnxferry.OnnxferryError:
            refused += 1
        else:
            refused += command == "check" and not result.ok
    assert refused or command == "view"


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", [b"Relu", b"alpha", b"middle", b"first"])
def test_a_name_that_is_not_utf8_works_or_is_refused(name, command, tmp_path):
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { [first] middle = Relu(x)  y = Elu <alpha = 2.0> (middle) }")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString().replace(name, b"\xff" + name[1:]))
    breaks_the_node = name in (b"Relu", b"alpha")
    with contextlib.suppress(onnxferry.OnnxferryError) if breaks_the_node else contextlib.nullcontext():
        COMMANDS[command](tmp_path / "model.onnx", tmp_path)


def doubling_functions(levels, innermost="b = Relu(a)", calls="c = local.F{0}(a)  b = local.F{0}(c)"):
    bodies = [innermost, *(calls.format(level) for level in range(levels))]
    functions = "".join(
        f'<domain: "local", opset_import: ["": 17, "local": 1]> F{level} (a) => (b) {{ {body} }}'
        for level, body in enumerate(bodies)
    )
    return parse(f"g (float[1] x) => (float[1] y) {{ y = local.F{levels}(x) }} {functions}", local=1)


def sparse_constants(count, size):
    model = parse("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    for number in range(count):
        values, places = numpy_helper.from_array(np.ones(1, "f4"), f"w{number}"), numpy_helper.from_array(np.array([0]))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [size]))
    return model


LARGE_CONSTANT = f"k = Constant <value = float[1000] {{{', '.join(['1'] * 1000)}}}> ()  b = Add(a, k)"


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "to-tf"])
@pytest.mark.parametrize(
    ("model", "limit"),
    [
        (doubling_functions(21), "more than 2,000,000 nodes"),
        (doubling_functions(19, LARGE_CONSTANT), "bytes of constants"),
        (doubling_functions(1500, calls="b = local.F{0}(a)"), "more than 100 deep"),
        (sparse_constants(8, 2**23), "limit on constants"),
    ],
    ids=["nodes", "repeated constants", "depth", "sparse constants"],
)
def test_each_limit_holds_in_every_command(model, limit, command, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(onnxferry.UnsupportedError, match=limit):
        COMMANDS[command](tmp_path / "model.onnx", tmp_path)
