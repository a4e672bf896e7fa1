"""Reads how LBANN was started from the launcher's batch.sh, and what it reported from out.log."""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import webencodings

from onnxferry.io.files import reading
from onnxferry.lbann.model.network import Device, Dims, Tensor

SCRIPT, LOG = "batch.sh", "out.log"

_SWITCHES = frozenset({"disable_cuda", "no_inplace", "generate_multi_proto"})
_OPTIONS = frozenset(
    {"prototext", "model", "reader", "metadata", "optimizer", "num_epochs"}
    | {"ckpt_dir", "checkpoint_dir", "restart_dir", "load_model_weights_dir"}
)
_VARIABLE = "LBANN_NO_INPLACE"
# It may be set for one command, also through an option of srun or mpiexec.
_NO_INPLACE = re.compile(rf"(?:^|[,=]){_VARIABLE}=([^,]*)")
# A word that names the flag or the variable, and does not plainly turn it off.
_MAY_TURN_OFF = re.compile(rf"(?:--no_inplace|{_VARIABLE})(?!\w|=(?i:0+|false|)(?:,|$))")
_SCHEDULER_OPTIONS = re.compile(r"^#\s?(?=SBATCH|BSUB|PBS|flux:)", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
# A shell's word, its comment, or the end of a command. Unlike shlex, this accepts a quote that is never closed.
_SHELL_TOKEN = re.compile(r"""(?P<word>(?:[^\s;&|#'"]|(?<=\S)#|"[^"]*+"|'[^']*+')++)|#.*|(?P<end>[;&|\n])""")
_BEFORE_ASSIGNMENTS = frozenset({"export", "declare", "readonly", "-x", "then", "else", "do"})
_LONGEST_LINE = 1 << 16
_BLOCK_BYTES = 1 << 20
# Each line may follow a prefix, as mpiexec and srun add the rank.
_LOG_LINE = re.compile(
    r"(?P<start>STARTING lbann with this command line:)"
    r"|LBANN version:? \"?v?(?P<version>0\.\d{1,3})[.\d\"]*(?: \((?P<commit>[^)]*)\))?"
    r"| (?:GPU|CUDA) +: (?P<no_gpu>NOT detected)"
    r"| (?:cuda: +|CUDA +: )(?P<cuda>enabled|disabled)"
    r"|datatype size: +(?P<datatype_size>\d{1,2})"
    r"|Processes per (?:trainer|model) +: (?P<ranks>\d{1,9})"
    r"|training epoch (?P<epoch>\d{1,9}) objective function"
    r"|writing options and prototext to file: (?P<saved_as>\S+)"
    r"| (?P<input>\S+) \(input[^()]*\): \{\} -> \{(?P<children>.*)"
    r"| (?P<layer>Data layout: (?:data|model).parallel)"
    r"| (?P<in_place>In-place)\s*$"
)
_CHILD_DIMS = re.compile(r" \((\d{1,10}(?:x\d{1,10}){0,15})\)(?:, |\})")


@dataclass
class Launch:
    """One start of LBANN, as far as one file tells."""

    source: str
    line: int | None = None
    # LBANN's flags without their dashes. None if the file does not show the command line.
    flags: dict[str, str] | None = None
    no_inplace_variable: bool = False
    # The line of a script that may turn in-place mode off, in a way that is not followed.
    unclear_no_inplace: int | None = None
    version: str | None = None
    # Whether the build's `git describe` shows commits after a release.
    is_development_build: bool = False
    device: Device | None = None
    datatype_size: int | None = None
    ranks: int | None = None
    epochs_done: int | None = None
    # The merged copy that LBANN saved of the files that it was started with.
    saved_as: str | None = None
    # Whether any layer ran in place, if the log describes the layers.
    describes_in_place: bool | None = None
    # The shapes that the description of the layers gives each input. A log may describe several models.
    input_dims: dict[Tensor, set[Dims]] = field(default_factory=dict)
    model_files: list[str] = field(default_factory=list)

    @property
    def place(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"

    def flag(self, name: str) -> str | None:
        return (self.flags or {}).get(name)

    def take_command(self, words: Iterable[str]) -> None:
        self.flags = _flags(list(words))
        # Up to 0.102, several models are given as {first,second}.
        paths = re.split("[{},]", self.flag("prototext") or self.flag("model") or "")
        names = (PurePosixPath(path).name for path in paths)
        self.model_files = [name for name in names if name and "$" not in name]


def read_launches(folder: Path) -> list[Launch]:
    """What the script in this folder starts, and then what its log shows."""
    with reading(folder):
        try:
            files = {path.name.lower(): path for path in folder.iterdir() if path.name.lower() in (SCRIPT, LOG)}
        except PermissionError:  # A file can be shared from a folder that others may not list.
            files = {name: folder / name for name in (SCRIPT, LOG)}
    launches: list[Launch] = []
    for name, parse in ((SCRIPT, _script_launches), (LOG, _logged_launches)):
        with reading(folder / name):
            if name in files and files[name].is_file():
                launches += parse(_lines(files[name]), files[name].name)
    return launches


def _lines(path: Path) -> Iterator[str]:
    """A log can be very large, so it is read in blocks."""
    with path.open("rb") as file:
        rest = ""
        for text in webencodings.iter_decode(iter(lambda: file.read(_BLOCK_BYTES), b""), "utf-8")[0]:
            # The last line may be incomplete, or lack the second half of its line end.
            *lines, rest = (rest[-_LONGEST_LINE:] + text).splitlines(keepends=True)
            yield from (line[:_LONGEST_LINE].rstrip("\r\n") for line in lines)
        yield rest.rstrip("\r\n\x1a")


def _flags(words: list[str]) -> dict[str, str]:
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, has_value, value = word.removeprefix("--").partition("=")
        if not word.startswith("--"):
            continue
        if name in _SWITCHES and (not has_value or _is_true(value)):
            flags[name] = "true"
        elif name in _OPTIONS:
            flags[name] = value if has_value else following
    return flags


def _is_true(value: str) -> bool:
    """As LBANN reads a truth value: a word in any letter case, or a number."""
    return value.lower() == "true" or re.match(r"[-+]?0*[1-9]", value) is not None


def _script_launches(lines: Iterable[str], source: str) -> list[Launch]:
    """Follows plain commands and variables. Nothing is run, and both branches of a condition count."""
    variables: dict[str, str] = {}
    launches = []
    is_exported, unclear = False, None
    for number, command in _commands(lines):
        names = [word.partition("=")[0] for word in command]
        is_exported |= (_VARIABLE in names and not {"export", "-x"}.isdisjoint(names)) or command[:2] == ["set", "-a"]
        if command[0] == "unset":
            variables = {name: value for name, value in variables.items() if name not in command}
            unclear = None if _VARIABLE in command else unclear
            continue
        words = [string.Template(word).safe_substitute(variables)[:_LONGEST_LINE] for word in command]
        assignments = [_ASSIGNMENT.fullmatch(word) for word in words if word not in _BEFORE_ASSIGNMENTS]
        if _may_turn_in_place_off(words, is_assignment=all(assignments)):
            unclear = number
        if all(assignments):
            variables.update((each[1], each[2]) for each in assignments if each)
            continue
        # An expanded variable may hold several arguments.
        words = [
            part
            for word, written in zip(words, command, strict=True)
            for part in (word.split() if written.startswith("$") else [word])
        ]
        launch = Launch(source, number)
        launch.take_command(words)
        if _starts_lbann(words, launch):
            settings = [variables.get(_VARIABLE, "") if is_exported else ""]
            settings += [value for word in words for value in _NO_INPLACE.findall(word)]
            launch.no_inplace_variable = _is_true(settings[-1])
            launch.unclear_no_inplace = unclear
            launches.append(launch)
    if not launches and is_exported and _is_true(variables.get(_VARIABLE, "")):
        return [Launch(source, no_inplace_variable=True)]
    return launches or ([Launch(source, unclear_no_inplace=unclear)] if unclear else [])


def _may_turn_in_place_off(words: list[str], *, is_assignment: bool) -> bool:
    """A plain value that is given to a variable is followed, so it leaves no doubt."""
    if is_assignment:
        words = [word for word in words if not re.fullmatch(r"\w+=[-\w\s]*", word)]
    return words[:1] not in (["echo"], ["printf"]) and any(map(_MAY_TURN_OFF.search, words))


def _starts_lbann(words: list[str], launch: Launch) -> bool:
    if not words or words[0] in ("echo", "printf"):
        return False
    flags = launch.flags or {}
    # Other programs take --model or --num_epochs too.
    return bool(flags.keys() & {"prototext", *_SWITCHES}) or flags.keys() >= {"model", "reader"}


def _commands(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Each command's last line, and its words without their quotes."""
    begun = ""
    for number, line in enumerate(lines, start=1):
        if line.rstrip().endswith("\\") and not line.lstrip().startswith("#"):
            begun = (begun + line.rstrip()[:-1])[-_LONGEST_LINE:]
            continue
        words: list[str] = []
        for token in _SHELL_TOKEN.finditer(f"{begun}{_SCHEDULER_OPTIONS.sub('', line)}\n"):
            if token["word"]:
                words.append(re.sub("[\"']", "", token["word"]))
            elif token["end"] and words:
                yield number, words
                words = []
        begun = ""


def _logged_launches(lines: Iterable[str], source: str) -> list[Launch]:
    """A scheduler may append each job to the same log."""
    launches = [Launch(source)]
    command_follows = False
    for number, line in enumerate(lines, start=1):
        if command_follows and line.strip():
            launches[-1].take_command(line.split())
            command_follows = False
        elif (match := _LOG_LINE.search(line)) and match["start"]:
            launches.append(Launch(source, number))
            command_follows = True
        elif match:
            _take_report(launches[-1], match)
    return launches[1:] if launches[0] == Launch(source) else launches


def _take_report(launch: Launch, match: re.Match[str]) -> None:
    if match["version"]:
        launch.version = match["version"]
        launch.is_development_build |= re.search(r"-\d+-g[0-9a-f]+", match["commit"] or "") is not None
    elif match["no_gpu"] or match["cuda"]:
        launch.device = "gpu" if match["cuda"] == "enabled" else "cpu"
    elif match["datatype_size"]:
        launch.datatype_size = int(match["datatype_size"])
    elif match["ranks"]:
        launch.ranks = int(match["ranks"])
    elif match["epoch"]:
        launch.epochs_done = max(launch.epochs_done or 0, int(match["epoch"]) + 1)
    elif match["saved_as"]:
        launch.saved_as = match["saved_as"]
    elif match["input"]:
        for output, text in enumerate(_CHILD_DIMS.findall(match["children"])):
            if min(dims := tuple(map(int, text.split("x")))) > 0:
                launch.input_dims.setdefault(Tensor(match["input"], output), set()).add(dims)
    else:
        launch.describes_in_place = bool(launch.describes_in_place or match["in_place"])
