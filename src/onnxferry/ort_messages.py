"""The one place that reads the text of ONNX Runtime's errors.

A text only shortens a message, steers a search or spares a run. One that is not recognized is still a failure.
"""

import re

# Its status code, the model's file, and the place in its own source with the function's signature.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed: ?|Exception during initialization: "
    r"|This is an invalid model. (?:In Node, .*? , Error )?"
    r"|(?<![\w/])\w+\.(?:cc|h):\d+ \w+ (?![^()]*::)"
    r"|\S+\.(?:cc|h|cpp):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with .*?\])? "
)
# What it puts before a kernel's message, once for each node around it.
_PREAMBLE = re.compile(r"Non-zero status code returned while running \S+ node\. Name:'.*?' Status Message: ")
_NODE_NAME = re.compile(r"(?:[Nn]ode name: |\bName: ?'?|[Nn]ode \(|with name '|node:')([^\s')]+)")
# Not a part of a name, of a fraction, or of a place in its source.
_NUMBER = re.compile(r"(?<![\w./])(?<!\.cc:)(?<!\.h:)\d+(?![\w/]|\.\w)")
_MISFIT = re.compile(
    r"broadcast|dimension mismatch|dimensions must match|Incompatible dimensions|cannot be reshaped", re.IGNORECASE
)
_TELLING_END = 40


def without_noise(message: str) -> str:
    return _NOISE.sub("", message)


def kernel_message(message: str) -> str:
    return _PREAMBLE.sub("", message)


def node_names(message: str) -> list[str]:
    """Of nested nodes, the innermost comes last."""
    return _NODE_NAME.findall(message)


def numbers(message: str) -> list[int]:
    """Mostly the sizes that a kernel got, and those that it wanted."""
    return [int(text) for text in _NUMBER.findall(message) if len(text) <= 20]


def wording(message: str) -> str:
    """What stays the same when a failure is repeated at other sizes."""
    return _NUMBER.sub("", message)


def has_cause_of(message: str, other: str) -> bool:
    """Whether a message holds the cause that another ends with, whatever places they name before it."""
    return other[-_TELLING_END:] in message


def says_operands_misfit(message: str) -> bool:
    """Whether a kernel is known to have refused the shapes of its operands, as it would in any session."""
    return bool(_MISFIT.search(kernel_message(message))) and "re-use buffer" not in message
