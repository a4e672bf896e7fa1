"""Plants faults in right conversions, and counts how many the proof catches. Exits with 1 if that is under 95%,
or if there are fewer than 200.

usage: python benchmarks/mutants.py [--each N] [--seed N] [MODEL.onnx ...]

It takes the tests' small models, a few that hide their insides, all-MiniLM-L6-v2 (90 MB, from Hugging Face), and
the models that are given. A mutant is left out if it provably changes nothing, or, as too easy, if ONNX Runtime does
not load it. One counts as caught only if the proof refuses it.
"""

import argparse
import itertools
import logging
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from faults import FAULTS
from huggingface_hub import hf_hub_download
from minilm import REPOSITORY

import onnxferry
from onnxferry.graph import scopes
from onnxferry.graph.op_families import SHAPE_READERS
from onnxferry.io.loading import load_model
from onnxferry.ops.registry import load_registry
from onnxferry.proof.analysed import AnalysedModel
from onnxferry.proof.prove import prove
from onnxferry.proof.settings import Settings
from onnxferry.runtime.remote import RemoteSession, Side

CASES = Path(__file__).parents[1] / "tests/data/onnx"
LEAST_SHARE, LEAST_MUTANTS = 0.95, 200
HIDING = {
    "labels": """g (float[N, 6] x) => (int64[N] y)
        <float[6] w = {1, -2, 0.5, 3, -1, 2}, float[6] c = {1, 0, 2, -1, 1, 3}> {
        a = Mul(x, w)  b = Add(a, c)  d = LeakyRelu<alpha = 0.1>(b)  e = Sub(d, x)  p = Softmax<axis = -1>(e)
        y = ArgMax<axis = 1, keepdims = 0, select_last_index = 0>(p) }""",
    "detector": """g (float[N, 4] x, float[N] s) => (float[K, 4] y)
        <float bar = {0.5}, float k = {12}, float side = {640}> {
        t = Tanh(s)  u = Sub(t, k)  p = Sigmoid(u)  keep = Greater(p, bar)  kept = Compress<axis = 0>(x, keep)
        e = Exp(kept)  f = Add(e, kept)  y = Mul(f, side) }""",
    "decoder": """g (float[N, T] x, int64[N, T] mask) => (float[N, T] y)
        <int64[1] one = {1}, float low = {-1e4}, float k = {0.3}> {
        size = Shape<start = 1>(x)  prompt = Greater(size, one)  on = Cast<to = 9>(mask)  m = Where(on, x, low)
        y = If(prompt) <then_branch = t () => (float[N, T] a) { s = Mul(m, k)  a = Softmax<axis = 1>(s) },
                        else_branch = e () => (float[N, T] b) { u = Add(x, k)  v = Tanh(u)  b = Div(v, k) }> }""",
    "steps": """g (int64 n, float[N, 3] x) => (float[N, 3] y) <float[3] w = {0.9, -0.8, 0.7}> {
        y = Loop(n, , x) <body = b (int64 i, bool c, float[N, 3] old) => (bool go, float[N, 3] new) {
            go = Identity(c)  a = Mul(old, w)  t = Tanh(a)  new = Add(t, x) }> }""",
}


def small_models():
    for name, text in HIDING.items():
        yield name, load_model(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}'))
    for kind in ("plain", "control", "custom"):
        yield from ((case.name, load_model(case / "model.onnx")) for case in sorted((CASES / kind).iterdir()))


def real_models(paths):
    yield "all-MiniLM-L6-v2", load_model(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    yield from ((path.stem if path.stem != "model" else path.parent.name, load_model(path)) for path in paths)


def mutated(model, output, fault, seed):
    """A copy with the fault at the node that computes `output`. None if it has no such node, or the fault no place."""
    copy = AnalysedModel(model, load_registry())
    value = copy.values.get(output)
    if (
        value is None
        or value.producer() is None
        or not FAULTS[fault](copy.model, value.producer(), np.random.default_rng(seed))
    ):
        return None
    for inner in scopes.values(copy.model):
        if inner.producer() is not None and not inner.is_graph_output():
            inner.shape = None
    return copy.model


def loads(model):
    try:
        with RemoteSession(Side.onnx(model, only_ort=True)) as session:
            session.open()
    except onnxferry.OnnxferryError:
        return False
    return True


def live_nodes(analysed):
    """Those whose elements an output may depend on. A Where with a constant condition may never choose an operand."""
    live, pending = set(), list(analysed.model.graph.outputs)
    while pending:
        node = pending.pop().producer()
        if node is None or node in live or node in analysed.analysis.dead:
            continue
        live.add(node)
        read = () if node.op_type in SHAPE_READERS else node.inputs
        if node.op_type == "Where" and (condition := analysed.constant(read[0])) is not None:
            read = [read[2 - truth] for truth in (False, True) if (condition == truth).any()]
        pending += [*filter(None, read), *(value for _, body in scopes.bodies(node) for value in body.outputs)]
    return live


def mutants(right, count, random, planted):
    """The kinds of faults that have been planted least come first."""
    analysed = AnalysedModel(right, load_registry())
    live = live_nodes(analysed)
    nodes = [node for node in analysed.nodes if node.outputs[0] in analysed.from_data and node in live]
    for fault in sorted(FAULTS, key=planted.__getitem__):
        trial = AnalysedModel(right, load_registry())
        for place in random.permutation(len(nodes))[:200]:
            output, seed = str(nodes[place].outputs[0].name), int(random.integers(2**31))
            if not FAULTS[fault](trial.model, trial.values[output].producer(), np.random.default_rng(seed)):
                continue
            if (mutant := mutated(right, output, fault, seed)) is not None and loads(mutant):
                yield mutant, output, fault, seed
                count -= 1
            break
        if not count:
            return


def verdict(original, result, convert=None):
    # Only a Loop can be made endless. Elsewhere a short limit would let a busy machine pass for a caught fault.
    settings = Settings(timeout=15) if any(node.op_type == "Loop" for node in scopes.nodes(original)) else Settings()
    try:
        return prove(Side.onnx(original), Side.onnx(result), settings, convert=convert).verdict
    except onnxferry.MismatchError:
        return "differ"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--each", type=int, default=7, help="mutants of each model (default: 7)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    random, planted, caught, refused = np.random.default_rng(options.seed), Counter(), Counter(), []
    for name, original in itertools.chain(small_models(), real_models(options.models)):
        right = onnxferry.adapt(original, "onnx", compare=False)
        if (sound := verdict(original, right)) != "match":
            print(f"{name}: the right conversion gets the verdict {sound!r}", flush=True)
            refused += [name] * (sound == "differ")
        for number, (mutant, output, fault, seed) in enumerate(mutants(right, options.each, random, planted)):

            def convert(part, _, planting=(output, fault, seed)):
                return Side.onnx(mutated(part, *planting) or part)

            # Every third stands for a converter to another format, whose result the proof cannot look into.
            is_opaque = number % 3 == 2 and not right.changes
            outcome = verdict(original, mutant, convert if is_opaque else None)
            planted[fault] += 1
            caught[fault] += outcome == "differ"
            if outcome != "differ":
                print(f"missed: {fault} at {output} in {name}{', opaque' * is_opaque}: {outcome}", flush=True)
        print(f"after {name}: {caught.total()} of {planted.total()}", flush=True)
    print("\n| Fault | Mutants | Caught |\n|---|---|---|")
    for fault in FAULTS:
        print(f"| {fault.capitalize()} | {planted[fault]} | {caught[fault]} |")
    share = caught.total() / planted.total()
    print(f"| All | {planted.total()} | {caught.total()} ({share:.1%}) |")
    return 0 if share >= LEAST_SHARE and planted.total() >= LEAST_MUTANTS and not refused else 1


if __name__ == "__main__":
    sys.exit(main())
