"""The values of protobuf's text format: numbers, truth values, enums and strings."""

import re
from collections.abc import Callable

import numpy as np

from onnxferry.lbann.model.schema import Choice, NumberArray

GAP = r"\s*+(?:\#[^\n]*+\s*+)*+"
STRING = r"""(?:"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+')"""
SCALAR = rf"{STRING}(?:{GAP}{STRING})*+|(?:-{GAP})?[\w.]++(?:(?<=[\d.][eE])[+-]\w++)?"
DECIMAL = r"-?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?+"

_STRING_OR_COMMENT = re.compile(rf"({STRING})|#[^\n]*+")
_MINUS = re.compile(rf"-{GAP}")
_INTEGER = re.compile(r"(-?)(?:0[xX]([0-9a-fA-F]{1,20})|0([0-7]{0,24})|([1-9]\d{0,20}))", re.ASCII)
_FLOAT = re.compile(rf"({DECIMAL})f?|(-?(?:inf|infinity|nan))", re.ASCII | re.IGNORECASE)
_NUMBER_LIST = re.compile(r"[\s\d.eE+-]*+", re.ASCII)
_ESCAPE = re.compile(
    rb"\\(?:([0-7]{1,3})|[xX]([0-9a-fA-F]{1,2})|((?:u[0-9a-fA-F]{4}\\)*u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|(.))", re.DOTALL
)
_NAMED_ESCAPES = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_TRUTH = {"true": True, "True": True, "t": True, "false": False, "False": False, "f": False}


def is_string(token: str) -> bool:
    return token[0] in "\"'"


def to_bytes(token: str) -> bytes:
    if not is_string(token):
        raise ValueError("a string in quotes")
    parts = (part[1:-1].encode("utf-8", "surrogateescape") for part in _STRING_OR_COMMENT.findall(token) if part)
    return b"".join(_ESCAPE.sub(_unescape, part) for part in parts)


def to_str(token: str) -> str:
    if token[0] == '"' and token.count('"') == 2 and token[-1] == '"' and "\\" not in token:
        return token[1:-1]
    return to_bytes(token).decode("utf-8", "surrogateescape")


def to_int(token: str) -> int:
    match = _INTEGER.fullmatch(_MINUS.sub("-", token) if token[0] == "-" else token)
    if match is None:
        raise ValueError("a whole number")
    sign, hexadecimal, octal, decimal = match.groups()
    size = int(decimal) if decimal else int(hexadecimal, 16) if hexadecimal else int(octal or "0", 8)
    return _in_range(-size if sign else size)


def to_float(token: str) -> float:
    match = _FLOAT.fullmatch(_MINUS.sub("-", token, 1) if token[0] == "-" else token)
    if match is None:
        raise ValueError("a number")
    return float(match[1] or match[2])


def to_bool(token: str) -> bool:
    if token in _TRUTH:
        return _TRUTH[token]
    if _INTEGER.fullmatch(token) and to_int(token) in (0, 1):
        return bool(to_int(token))
    raise ValueError("true or false")


def to_choice(token: str) -> Choice:
    if token.isidentifier():
        return Choice(token)
    if not _INTEGER.fullmatch(token):
        raise ValueError("a name without quotes")
    return Choice(to_int(token))


CONVERTERS: dict[type, Callable[[str], object]] = {
    bytes: to_bytes,
    str: to_str,
    int: to_int,
    float: to_float,
    bool: to_bool,
    Choice: to_choice,
}


def spaced_ints(text: str) -> list[int]:
    """The whole numbers of a list in its older form, "3 224 224". LBANN reads them in decimal."""
    words = text.split()
    if not all(re.fullmatch(r"[+-]?\d{1,20}", word, re.ASCII) for word in words):
        raise ValueError("whole numbers with spaces between")
    return [_in_range(int(word)) for word in words]


def spaced_floats(text: str) -> NumberArray:
    """The numbers of a list in its older form, "0.5 -1"."""
    try:
        if _NUMBER_LIST.fullmatch(text):
            return np.array(text.split(), np.float64)
        return np.array([to_float(word.removeprefix("+")) for word in text.split()], np.float64)
    except (ValueError, IndexError):
        raise ValueError("numbers with spaces between") from None


def _in_range(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise ValueError("a whole number that fits in 64 bits")
    return number


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, unicode, named = match.groups()
    if octal or hexadecimal:
        return bytes([(int(octal, 8) if octal else int(hexadecimal, 16)) & 0xFF])
    try:
        if unicode:
            # Through UTF-16, which joins the two halves of a surrogate pair.
            return match[0].decode("unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16").encode()
        return bytes([_NAMED_ESCAPES[named[0]]])
    except (KeyError, UnicodeError):
        raise ValueError(f"a string without the invalid escape {match[0].decode('ascii', 'replace')}") from None
