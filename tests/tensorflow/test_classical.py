"""What scikit-learn's and LightGBM's exporters write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxferry
from tests.onnx_models import Case, normal
from tests.tensorflow.support import assert_agree, converted

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TEXTS = np.array(["The cat, the hat", "", "a", "Ünï İ ß ΑΣ x_1 the cat", "#"], object)
#: Whole numbers meet the thresholds.
SAMPLES = np.where(normal(40, 3, seed=1) > 1.3, np.nan, normal(40, 3).round()).astype("f")


def ml(op, x, outputs=1, **attributes):
    return Case(op, x if isinstance(x, list) else [x], attributes, outputs, domain="ai.onnx.ml")


def forest(prefix, targets, *, positive=False):
    """Three trees of 7, 3 and 1 nodes. Each leaf votes for one target."""
    random, nodes = np.random.default_rng(0), [(t, i, n) for t, n in enumerate((7, 3, 1)) for i in range(n)]
    leaves = [(t, i) for t, i, n in nodes if i >= n // 2]
    weights = random.normal(size=len(leaves))
    return {
        "nodes_treeids": [t for t, _, _ in nodes],
        "nodes_nodeids": [i for _, i, _ in nodes],
        "nodes_modes": [MODES[(i + 5 * t) % 6] if i < n // 2 else "LEAF" for t, i, n in nodes],
        "nodes_featureids": [i % 3 for _, i, _ in nodes],
        "nodes_values": [float(i % 2) for _, i, _ in nodes],
        "nodes_truenodeids": [(2 * i + 1) * (i < n // 2) for _, i, n in nodes],
        "nodes_falsenodeids": [(2 * i + 2) * (i < n // 2) for _, i, n in nodes],
        "nodes_missing_value_tracks_true": [i % 2 for _, i, _ in nodes],
        f"{prefix}_treeids": [t for t, _ in leaves],
        f"{prefix}_nodeids": [i for _, i in leaves],
        f"{prefix}_ids": [place % targets for place in range(len(leaves))],
        f"{prefix}_weights": (np.abs(weights) / 3 if positive else weights - 0.2).tolist(),
    }


def classifier(labels, targets, positive=False, **form):
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    return ml(
        "TreeEnsembleClassifier",
        SAMPLES,
        2,
        **forest("class", targets, positive=positive),
        **{f"classlabels_{kind}": labels},
        **form,
    )


def tokenizer(pattern, mark=0, least=1):
    form = {"tokenexp": pattern, "mark": mark, "mincharnum": least, "pad_value": "#"}
    return Case("Tokenizer", [TEXTS], form, domain="com.microsoft")


def counter(mode, skip):
    tokens = np.random.default_rng(0).integers(0, 3, (3, 12))
    pool = {"pool_int64s": [1, 2, 0, 1, 2, 2, 1, 1, 0], "ngram_counts": [0, 2, 6], "ngram_indexes": [4, 0, 2, 1, 3]}
    form = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": skip, "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}
    return Case("TfIdfVectorizer", [tokens], {"mode": mode, **pool, **form})


LINEAR = {"coefficients": normal(9).tolist(), "intercepts": [0.5, 0.0, -1.0]}
CASES = {
    **{
        f"trees that take the {how}": ml(
            "TreeEnsembleRegressor",
            SAMPLES,
            **forest("target", 3),
            n_targets=3,
            aggregate_function=how,
        )
        for how in ("SUM", "AVERAGE", "MIN", "MAX")
    },
    "trees on doubles": ml(
        "TreeEnsembleRegressor", SAMPLES.astype("d"), **forest("target", 1), n_targets=1, base_values=[2.0]
    ),
    **{
        f"four classes with {how}": classifier([7, 3, 5, 9], 4, post_transform=how)
        for how in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
    },
    "classes with base values": classifier(["a", "b", "c"], 3, base_values=[0.1, -0.2, 0.3]),
    "a forest of two classes": classifier([4, 2], 1, positive=True),
    "boosting of two classes": classifier(["no", "yes"], 1, post_transform="LOGISTIC", base_values=[0.3]),
    "raw scores of two classes": classifier([0, 1], 1),
    "a linear classifier": ml(
        "LinearClassifier", normal(5, 3), 2, **LINEAR, classlabels_strings=["a", "b", "c"], post_transform="LOGISTIC"
    ),
    "a linear regressor": ml("LinearRegressor", normal(2, 3), **LINEAR, targets=3),
    **{
        f"the norm {norm}": ml("Normalizer", np.float32([[0, 0], [-3, 1], [-2, -1]]), norm=norm)
        for norm in ("MAX", "L1", "L2")
    },
    "imputed NaN": ml("Imputer", SAMPLES, imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=np.nan),
    "imputed integers": ml("Imputer", np.array([[0, 1]]), imputed_value_int64s=[9], replaced_value_int64=1),
    "one-hot texts": ml("OneHotEncoder", TEXTS[:, None], cats_strings=["a", ""]),
    "one-hot floats": ml("OneHotEncoder", np.float32([1.5, 7, 3]), cats_int64s=[3, 1]),
    "joined features": ml("FeatureVectorizer", [normal(2, 3), normal(2, 1)], inputdimensions=[2, 2]),
    "maps": ml("ZipMap", normal(3, 2), classlabels_strings=["b", "a"]),
    **{
        f"{action} in {locale}": Case(
            "StringNormalizer", [TEXTS], {"case_change_action": action, "locale": locale, "stopwords": ["A", "#"]}
        )
        for action in ("LOWER", "UPPER")
        for locale in ("C", "C.UTF-8")
    },
    "words": tokenizer("[a-zA-Z0-9_]+"),
    "long words with marks": tokenizer(r"\b\w\w+\b", mark=1, least=3),
    "letters": tokenizer("."),
    **{f"{mode} with {skip} skips": counter(mode, skip) for mode, skip in (("TF", 0), ("IDF", 1), ("TFIDF", 2))},
}


def model_of(case):
    model, feeds = case.model(dynamic=True)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, feeds


@pytest.mark.parametrize("name", CASES)
def test_ops_match_onnx_runtime(name):
    assert_agree(*model_of(CASES[name]))


def test_trees_test_for_membership():
    nodes = {"nodes_featureids": [0, 1], "nodes_modes": numpy_helper.from_array(np.uint8([6, 1]))}
    nodes |= {
        "nodes_truenodeids": [0, 1],
        "nodes_trueleafs": [1, 1],
        "nodes_falsenodeids": [1, 2],
        "nodes_falseleafs": [0, 1],
    }
    floats = {"nodes_splits": [0, 0], "leaf_weights": [1, 2, 3], "membership_values": [-1, 2, np.nan]}
    nodes |= {name: numpy_helper.from_array(np.float32(values)) for name, values in floats.items()}
    model, feeds = model_of(ml("TreeEnsemble", SAMPLES, **nodes, tree_roots=[0], leaf_targetids=[0, 1, 0], n_targets=2))
    model.opset_import[1].version = 5
    assert_agree(model, feeds)


@pytest.mark.parametrize("case", [tokenizer("a|ab"), tokenizer("a?(ab)?"), classifier([0, 1], 2)])
def test_what_would_differ_is_refused(case):
    with pytest.raises(onnxferry.UnsupportedError, match=r"longest|runtimes differ"):
        converted(model_of(case)[0])
