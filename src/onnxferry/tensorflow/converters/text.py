"""Normalizing text, cutting it into tokens, and counting n-grams."""

import functools
import re
import sys

import numpy as np

from onnxferry.data import Array
from onnxferry.errors import UnsupportedError
from onnxferry.tensorflow.call import Call
from onnxferry.tensorflow.converters.tables import places_among
from onnxferry.tensorflow.library import TfTensor, tf
from onnxferry.tensorflow.registry import converter
from onnxferry.tensorflow.sizes import count_to, larger, reshape, shaped, size_of, sizes, vector

# No text in UTF-8 holds this byte.
_MARK = b"\xff"
_ATOM = r"(?:\\[pP]\{\w+\}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]|[^\\\[(){}|*+?])"
# Without alternatives, and with one greedy repetition at most, the first match at a place is also the longest.
_PLAIN_PATTERN = re.compile(rf"{_ATOM}++(?:[*+?]|\{{\d+(?:,\d*)?\}})?{_ATOM}*+")


@functools.cache
def _case_table(upper: bool) -> Array:
    """Each letter that changes, with what it becomes. As in C, one letter always stays one."""
    change = str.upper if upper else str.lower
    pairs = ((code, change(chr(code))) for code in range(sys.maxunicode // 8))
    # Where Unicode's full mapping gives several letters, these have a simple one as well.
    simple = {code: ord(chr(code).title()[0]) for code in range(0x1F80, 0x1FF4) if len(chr(code).title()) == 1}
    found = (simple if upper else {0x130: ord("i")}) | {code: ord(new) for code, new in pairs if len(new) == 1}
    return np.array([pair for pair in found.items() if pair[0] != pair[1]])


def _recased(n: Call, texts: TfTensor, *, upper: bool) -> TfTensor:
    if n.attr("locale") in ("C", "POSIX"):
        return (tf.strings.upper if upper else tf.strings.lower)(texts)
    if not re.fullmatch(r"((?!tr|az)\w+([.-]\w+)*-?8?)?", n.attr("locale", "")):
        raise UnsupportedError(f"the letters of the locale {n.attr('locale')!r} are not known.")
    table = _case_table(upper)
    splits, codes = tf.raw_ops.UnicodeDecode(input=texts, input_encoding="UTF-8")
    places = places_among(codes, n.constant(table[:, 0], tf.int32))
    codes += tf.gather(n.constant([*table[:, 1] - table[:, 0], 0], tf.int32).get(), places)
    return tf.raw_ops.UnicodeEncode(input_values=codes, input_splits=splits, output_encoding="UTF-8")


@converter("StringNormalizer")
def string_normalizer(n: Call) -> TfTensor:
    x, action = n.ranked(0), n.attr("case_change_action")
    texts = tf.reshape(tf.ensure_shape(x.get(), [1, None] if x.rank == 2 else [None]), [-1])
    if stopwords := n.attr("stopwords"):
        given = [n.constant(stopwords, tf.string).get(), texts]
        words, keys = given if n.attr("is_case_sensitive") else (_recased(n, each, upper=False) for each in given)
        texts = tf.gather(texts, tf.raw_ops.ListDiff(x=keys, y=words).idx)
    texts = texts if action == "NONE" else _recased(n, texts, upper=action == "UPPER")
    texts = tf.concat([texts, tf.fill([tf.cast(tf.size(texts) == 0, tf.int32)], "")], 0)
    return texts[None] if x.rank == 2 else texts


@converter("Tokenizer", domain="com.microsoft", note="With a `tokenexp` that has no groups and one repetition at most.")
def tokenizer(n: Call) -> TfTensor:
    x, pattern = n.ranked(0).get(), n.attr("tokenexp", "")
    if not _PLAIN_PATTERN.fullmatch(pattern):
        raise UnsupportedError("TensorFlow finds the first match, not the longest, so it needs a plainer tokenexp.")
    texts = tf.reshape(x, [-1])
    marked = tf.strings.regex_replace(texts, "(?s)." if pattern == "." else pattern, _MARK + rb"\0" + _MARK)
    places, parts, _ = tf.raw_ops.StringSplitV2(input=marked, sep=_MARK)
    is_token = (places[:, 1] % 2 == 1) & (tf.strings.length(parts, unit="UTF8_CHAR") >= max(n.attr("mincharnum"), 1))
    kept = tf.where(is_token)[:, 0]
    tokens = tf.RaggedTensor.from_value_rowids(
        tf.gather(parts, kept), tf.gather(places[:, 0], kept), size_of(texts, 0), validate=False
    )
    if n.attr("mark"):
        start, end = (tf.fill(vector([size_of(texts, 0), 1]), mark) for mark in "\x02\x03")
        tokens = tf.concat([start, tokens, end], 1)
    y = tokens.to_tensor(n.attr("pad_value"))
    return reshape(y, [*sizes(x), size_of(y, 1)])


@converter("TfIdfVectorizer")
def tf_idf(n: Call) -> TfTensor:
    x = n.ranked(0).get()
    rows = tf.reshape(x, [1, -1]) if x.shape.rank < 2 else tf.ensure_shape(x, [None, None])
    rows = rows if rows.dtype == tf.string else tf.cast(rows, tf.int64)
    pool = np.array(n.attr("pool_strings" if rows.dtype == tf.string else "pool_int64s", []), object)
    words, numbers = np.unique(pool, return_inverse=True)
    levels = [part.reshape(-1, k) for k, part in enumerate(np.split(numbers, n.attr("ngram_counts"))[1:], 1)]
    columns = np.split(np.array(n.attr("ngram_indexes")), np.cumsum([len(level) for level in levels]))
    tokens, (batch, length) = places_among(rows, n.constant(words, rows.dtype)), sizes(rows)
    width = max(n.attr("ngram_indexes")) + 1
    places = [tf.zeros([0], tf.int64)]
    for k in range(n.attr("min_gram_length"), min(n.attr("max_gram_length"), len(levels)) + 1):
        for step in range(1, n.attr("max_skip_count") + 2 if k > 1 else 2) if len(levels[k - 1]) else ():
            starts = count_to(larger(length - (k - 1) * step, 0))
            grams = [tf.gather(tokens, starts + place * step, axis=1) for place in range(k)]
            found = _columns(n, grams, levels[k - 1], columns[k - 1], len(words) + 1)
            places.append(tf.reshape(tf.where(found < 0, found, found + count_to(batch)[:, None] * width), [-1]))
    joined = tf.concat(places, 0)
    y = tf.math.unsorted_segment_sum(tf.ones_like(joined, tf.float32), joined, vector([batch * width])[0])
    y, mode = reshape(y, [batch, width]), n.attr("mode")
    y = tf.minimum(y, 1.0) if mode == "IDF" else y
    if mode != "TF" and n.attr("weights"):
        if len(set(n.attr("ngram_indexes"))) != len(n.attr("weights")):
            raise UnsupportedError("each n-gram needs its own weight and its own column.")
        weights = np.zeros(width)
        weights[n.attr("ngram_indexes")] = n.attr("weights")
        y *= n.constant(weights, tf.float32).get()
    return shaped(y[0], [width]) if x.shape.rank < 2 else y


def _columns(n: Call, grams: list[TfTensor], known: Array, columns: Array, radix: int) -> TfTensor:
    """The output's column for each n-gram, or -1. Beginnings are numbered anew after each word, so none overflows."""
    found, numbers = tf.zeros_like(grams[0]), np.zeros(len(known), np.int64)
    for words, known_words in zip(grams, known.T, strict=True):
        keys, numbers = np.unique(numbers * radix + known_words, return_inverse=True)
        found = places_among(found * radix + words, n.constant(keys))
    table = np.full(numbers.max() + 2, -1)
    table[numbers] = columns
    return tf.gather(n.constant(table).get(), found)
