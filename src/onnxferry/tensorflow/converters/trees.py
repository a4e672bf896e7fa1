"""Tree ensembles. All trees step from their roots to their leaves together, for all samples at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError
from onnxferry.graph.tensors import array_of
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.classical import TRANSFORMS, class_labels, samples, transformed
from onnxferry.tensorflow.converters.tables import ML
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import divide, shaped, size_of, vector
from onnxferry.tensorflow.types import DType

# In the order of TreeEnsemble's codes.
_MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"]
_TESTS: list[Callable[..., TfTensor]] = [tf.less_equal, tf.less, tf.greater_equal, tf.greater, tf.equal, tf.not_equal]
_MEMBER = _MODES.index("BRANCH_MEMBER")
_AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
_NOTE = "No `PROBIT`, and no `post_transform` of a single target."


@dataclass
class _Forest:
    """The branches are numbered first, and then the leaves. The arrays up to `children` have a row for each branch."""

    features: Array
    modes: Array
    thresholds: Array
    missing_is_true: Array
    #: The next node if the test fails, and if it holds.
    children: Array
    roots: Array
    #: For each vote: its leaf, counted from the first leaf, its target and its weight.
    votes: tuple[Array, Array, Array]
    leaves: int
    #: The set of each branch that tests for membership.
    sets: tuple[Array, ...] = ()

    def depth(self) -> int:
        level = self.roots
        for steps in range(len(self.modes) + 1):
            if not (level := np.unique(level[level < len(self.modes)])).size:
                return steps
            level = self.children[level].ravel()
        raise UnsupportedError("a tree has a cycle.")


def _listed(n: Call, name: str, dtype: Any = np.int64) -> Array:
    found = n.attr(f"{name}_as_tensor") or n.attr(name, [])
    return np.asarray(found if isinstance(found, list) else array_of(found), dtype).ravel()


def _missing_is_true(n: Call, count: int) -> Array:
    given = _listed(n, "nodes_missing_value_tracks_true", bool)
    return given if given.size else np.zeros(count, bool)


def _by_ids(n: Call, prefix: str) -> _Forest:
    """Of the ops up to opset 3, which list leaves among the nodes, and name each by its tree and its id."""
    modes, trees = np.array(n.attr("nodes_modes", []), str), _listed(n, "nodes_treeids")
    is_branch, ids = modes != "LEAF", list(zip(trees.tolist(), n.attr("nodes_nodeids", []), strict=True))
    places = dict(zip(ids, np.argsort(np.argsort(~is_branch, kind="stable")).tolist(), strict=True))

    def numbered(trees: Array, nodes: Array) -> Array:
        return np.array([places[pair] for pair in zip(trees.tolist(), nodes.tolist(), strict=True)], np.int64)

    children = [numbered(trees[is_branch], _listed(n, f"nodes_{side}nodeids")[is_branch]) for side in ("false", "true")]
    leaves = numbered(_listed(n, f"{prefix}_treeids"), _listed(n, f"{prefix}_nodeids")) - is_branch.sum()
    targets, weights = _listed(n, f"{prefix}_ids"), _listed(n, f"{prefix}_weights", np.float64)
    return _Forest(
        _listed(n, "nodes_featureids")[is_branch],
        np.array([_MODES[:_MEMBER].index(mode) for mode in modes[is_branch]], np.int64),
        _listed(n, "nodes_values", np.float64)[is_branch],
        _missing_is_true(n, len(ids))[is_branch],
        np.stack(children, 1),
        np.array([places[ids[first]] for first in np.unique(trees, return_index=True)[1]]),
        (leaves[leaves >= 0], targets[leaves >= 0], weights[leaves >= 0]),
        int((~is_branch).sum()),
    )


def _leaves_reached(n: Call, forest: _Forest, x: TfTensor) -> TfTensor:
    """For each sample and each tree."""
    branches = len(forest.modes)

    def table(array: Array, dtype: DType, of_leaves: Any = 0) -> TfTensor:
        rest = np.broadcast_to(of_leaves, (forest.leaves, *array.shape[1:]))
        return n.constant(np.concatenate([array, rest]), dtype).get()

    # A leaf leads to itself.
    children = tf.reshape(table(forest.children, tf.int32, branches + np.arange(forest.leaves)[:, None]), [-1])
    features, thresholds = table(forest.features, tf.int32), table(forest.thresholds, x.dtype)
    modes, missing = table(forest.modes, tf.int32), table(forest.missing_is_true, tf.bool)
    sets = np.full((len(forest.sets) + 1, max(map(len, forest.sets), default=0)), math.nan)
    for row, members in zip(sets[1:], forest.sets, strict=True):
        row[: len(members)] = members
    set_of = table(np.cumsum(forest.modes == _MEMBER), tf.int32)

    def step(count: TfTensor, nodes: TfTensor) -> tuple[TfTensor, TfTensor]:
        values, holds = tf.gather(x, tf.gather(features, nodes), axis=1, batch_dims=1), None
        for mode in np.unique(forest.modes).tolist():
            if mode == _MEMBER:
                members = tf.gather(n.constant(sets, x.dtype).get(), tf.gather(set_of, nodes))
                test = tf.reduce_any(values[..., None] == members, -1)
            else:
                test = _TESTS[mode](values, tf.gather(thresholds, nodes))
            holds = test if holds is None else tf.where(tf.gather(modes, nodes) == mode, test, holds)
        if forest.missing_is_true.any():
            holds |= tf.gather(missing, nodes) & tf.math.is_nan(values)
        return count + 1, shaped(tf.gather(children, 2 * nodes + tf.cast(holds, tf.int32)), nodes.shape)

    shape, depth = [size_of(x, 0), len(forest.roots)], forest.depth()
    nodes = shaped(tf.broadcast_to(n.constant(forest.roots, tf.int32).get(), vector(shape)), shape)
    return (tf.while_loop(lambda count, _: count < depth, step, (0, nodes))[1] if depth else nodes) - branches


def _aggregated(n: Call, forest: _Forest, reached: TfTensor, targets: int, how: str, dtype: DType) -> TfTensor:
    """A target without any vote gets 0."""
    combine, reduce, neutral = {
        "MIN": (np.minimum, tf.reduce_min, math.inf),
        "MAX": (np.maximum, tf.reduce_max, -math.inf),
    }.get(how, (np.add, tf.reduce_sum, 0.0))
    scores = np.full((forest.leaves, targets), neutral)
    combine.at(scores, forest.votes[:2], forest.votes[2])
    y = reduce(tf.gather(n.constant(scores, dtype).get(), reached), 1)
    return divide(y, len(forest.roots)) if how == "AVERAGE" else tf.where(y == neutral, tf.zeros([], dtype), y)


def _with_base(n: Call, y: TfTensor) -> TfTensor:
    base = _listed(n, "base_values", np.float64)
    if base.size not in (0, y.shape[1]):
        raise UnsupportedError(f"runtimes differ on {base.size} base values for {y.shape[1]} scores.")
    return y + n.constant(base, y.dtype).get() if base.size else y


@converter("TreeEnsembleRegressor", domain=ML, note=_NOTE)
def tree_regressor(n: Call) -> TfTensor:
    x, forest, how = samples(n), _by_ids(n, "target"), n.attr("aggregate_function")
    y = _aggregated(n, forest, _leaves_reached(n, forest, x), n.attr("n_targets"), how, x.dtype)
    return transformed(tf.cast(_with_base(n, y), tf.float32), n.attr("post_transform"))


@converter("TreeEnsembleClassifier", domain=ML, note="No `PROBIT`. Of two classes, only the first may get votes.")
def tree_classifier(n: Call) -> tuple[TfTensor, TfTensor]:
    x, forest, labels = samples(n), _by_ids(n, "class"), class_labels(n, "classlabels_int64s")
    (leaves, classes, weights), how = forest.votes, n.attr("post_transform")
    reached, count = _leaves_reached(n, forest, x), labels.shape[0]
    if count <= 2 and (count < 2 or classes.any()):
        raise UnsupportedError("runtimes differ on the label, unless the votes of two classes are one score.")
    y = _with_base(n, _aggregated(n, forest, reached, 1 if count == 2 else count, "SUM", x.dtype))
    if count == 2:
        # Weights that are never negative are taken for probabilities of the second class.
        is_chance = bool((weights >= 0).all())
        if how not in ("NONE", "LOGISTIC") or (is_chance and how != "NONE"):
            raise UnsupportedError(f"runtimes differ on {how} for these weights of two classes.")
        best, y = tf.cast(y[:, 0] > 0.5 * is_chance, tf.int32), tf.concat([float(is_chance) - y, y], 1)
    else:
        # A class without a vote or a base value cannot win.
        voted = np.full((forest.leaves, count), _listed(n, "base_values", np.float64).size > 0)
        voted[leaves, classes] = True
        may_win = True if voted.all() else tf.reduce_any(tf.gather(n.constant(voted, tf.bool).get(), reached), 1)
        best = tf.argmax(tf.where(may_win, y, tf.constant(-math.inf, y.dtype)), 1)
    return tf.gather(labels, best), transformed(tf.cast(y, tf.float32), how)


@converter("TreeEnsemble", domain=ML, precise=True, note=_NOTE)
def tree_ensemble(n: Call) -> TfTensor:
    x, modes, members = samples(n), _listed(n, "nodes_modes"), _listed(n, "membership_values", np.float64)
    children = [
        _listed(n, f"nodes_{side}nodeids") + len(modes) * _listed(n, f"nodes_{side}leafs") for side in ("false", "true")
    ]
    targets, ends = _listed(n, "leaf_targetids"), np.flatnonzero(np.isnan(members)) + 1
    forest = _Forest(
        _listed(n, "nodes_featureids"),
        modes,
        _listed(n, "nodes_splits", np.float64),
        _missing_is_true(n, len(modes)),
        np.stack(children, 1),
        _listed(n, "tree_roots"),
        (np.arange(len(targets)), targets, _listed(n, "leaf_weights", np.float64)),
        len(targets),
        tuple(np.split(members, ends)[: np.count_nonzero(modes == _MEMBER)]),
    )
    how = _AGGREGATES[n.attr("aggregate_function")]
    y = _aggregated(n, forest, _leaves_reached(n, forest, x), n.attr("n_targets"), how, x.dtype)
    return transformed(y, TRANSFORMS[n.attr("post_transform")])
