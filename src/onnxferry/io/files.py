"""Reading and writing files safely: clear errors, and outputs that appear whole or not at all."""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from onnxferry.errors import InputError, OutputError

PathLike = str | os.PathLike[str]

# Nobody else may read a draft, until it gets the permissions of the file that it replaces.
_PRIVATE = 0o600
#: What ends a command. Windows has no SIGHUP.
ENDING_SIGNALS = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_LFS_POINTER = b"version https://"
# How each kind of archive starts, and what unpacks it.
_ARCHIVES = {
    rb"PK\x03\x04": ("a zip archive", "unzip"),
    rb".{257}ustar[\0 ]": ("a tar archive", "`tar -xf`"),
    rb"\x1f\x8b": ("compressed", "`tar -xf` or gunzip"),
    rb"BZh[1-9]": ("compressed", "`tar -xf` or bunzip2"),
    rb"\xfd7zXZ": ("compressed", "`tar -xf` or unxz"),
    rb"\x28\xb5\x2f\xfd": ("compressed", "`tar -xf` or unzstd"),
}


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the operating system's errors into refusals."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot be read: {_cause(error)}.") from error


def refuse_archive(path: Path, fault: str = "") -> None:
    """Weights stream from their own files, so a packed model or run has to be unpacked first."""
    with reading(path):
        if not path.is_file():
            return
        with path.open("rb") as file:
            head = file.read(512)
    for start, (kind, tool) in _ARCHIVES.items():
        if re.match(start, head, re.DOTALL):
            raise InputError(f"{path}: {fault}the file is {kind}. Unpack it with {tool}, and name what that gives.")


def first_bytes(path: Path) -> bytes:
    """Enough of a file to tell its format. A pipe, an empty file and a stand-in for the file are refused."""
    with reading(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: this is not an ordinary file. Save what it gives to one first.")
        with path.open("rb") as file:
            head = file.read(64)
    if not head:
        raise InputError(f"{path}: the file is empty.")
    refuse_lfs_pointer(path, head)
    return head


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    """`head` is the start of the file."""
    if head.startswith(_LFS_POINTER):
        raise InputError(f"{path}: this is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def checksum(file: Path, start: int = 0) -> str:
    with reading(file), file.open("rb") as opened:
        opened.seek(start)
        return hashlib.file_digest(opened, "sha256").hexdigest()


def changed_files(folder: Path, names: Iterable[str], written: Mapping[str, object]) -> list[str]:
    """Which of these files of an earlier output lack the checksum that they were written with."""
    return [name for name in names if not (folder / name).is_file() or checksum(folder / name) != written.get(name)]


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """A runtime may still hold a file in it when it is removed."""
    return tempfile.TemporaryDirectory(prefix="onnxferry-", ignore_cleanup_errors=True)


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuses an output that cannot be written or that is one of the inputs."""
    try:
        if path.is_dir():
            raise OutputError(f"{path}: this is a folder. Give the name of a file to write.")
        if not path.parent.is_dir():
            raise OutputError(f"{path}: the folder {path.parent} does not exist. Create it first.")
        if path.exists() and not path.is_file():
            raise OutputError(f"{path}: this is not an ordinary file. Choose another output.")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise OutputError(f"{path}: the output would replace an input. Choose another name.")
    except OSError as error:
        raise OutputError(f"{path}: cannot be written: {_cause(error)}.") from error


@contextlib.contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yields a scratch file for each path, and moves them all into place if the block succeeds.

    The first path is the one that refers to the others, as a model does to its external data. A link is written
    through, and a file that is replaced hands on its permissions.
    """
    targets = [Path(os.path.realpath(path)) for path in paths]
    drafts = [_scratch_name(target) for target in targets]
    try:
        for draft, target in zip(drafts, targets, strict=True):
            draft.touch(_PRIVATE if target.exists() else 0o666, exist_ok=False)
        yield drafts
        if len(targets) > 1 and any(target.exists() for target in targets):
            # The earlier files are deleted, not renamed over, so no file system would wait for the new data.
            for draft in drafts:
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
        with uninterrupted():
            for draft, target in zip(drafts, targets, strict=True):
                _inherit_permissions(draft, target)
            _swap(drafts, targets)
    except OSError as error:
        raise OutputError(f"{paths[0]}: cannot be written: {_cause(error)}. Nothing was changed.") from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


def check_output_folder(path: Path, owned: Callable[[Path], bool], inputs: Iterable[Path] = ()) -> None:
    """Refuses an output folder that cannot be made, or whose replacement would lose something.

    `owned` says whether a folder that is not empty holds nothing but an earlier output of the same kind.
    """
    try:
        if not path.parent.is_dir():
            raise OutputError(f"{path}: the folder {path.parent} does not exist. Create it first.")
        if not os.path.lexists(path):
            return
        if not path.is_dir():
            raise OutputError(f"{path}: this is not a folder. Give the name of a folder to write.")
        folder = path.resolve()
        if any(source.resolve().is_relative_to(folder) for source in inputs):
            raise OutputError(f"{path}: the output would replace an input. Choose another name.")
        if Path.cwd().is_relative_to(folder):
            raise OutputError(f"{path}: the output would replace the current folder. Name a new folder.")
        if any(folder.iterdir()) and not owned(folder):
            raise OutputError(
                f"{path}: this folder holds other files, which would be lost. "
                "Name a new folder, or move them away first."
            )
    except OSError as error:
        raise OutputError(f"{path}: cannot be written: {_cause(error)}.") from error


@contextlib.contextmanager
def replacing_folder(path: Path, owned: Callable[[Path], bool]) -> Iterator[Path]:
    """Yields an empty scratch folder, and moves it to `path` if the block succeeds.

    A folder that is already there is replaced only if `check_output_folder` allows it.
    """
    check_output_folder(path, owned)
    target = Path(os.path.realpath(path))  # a link stays, and leads to the new folder
    draft, earlier = _scratch_name(target), _scratch_name(target)
    try:
        draft.mkdir()
        _inherit_permissions(draft, target, adding=stat.S_IRWXU)
        yield draft
        with uninterrupted():
            check_output_folder(path, owned)  # files may have arrived while the block ran
            _inherit_permissions(draft, target)
            if target.exists():
                target.rename(earlier)
            try:
                draft.rename(target)
            except OSError:
                if earlier.exists():
                    earlier.rename(target)
                raise
            shutil.rmtree(earlier, ignore_errors=True)
    except OSError as error:
        raise OutputError(f"{path}: cannot be written: {_cause(error)}. Nothing was changed.") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _inherit_permissions(draft: Path, target: Path, adding: int = 0) -> None:
    if not target.exists():
        return
    earlier = target.stat()
    # Only a member may choose a group, and some file systems have neither groups nor modes.
    with contextlib.suppress(OSError, AttributeError):
        os.chown(draft, -1, earlier.st_gid)
    with contextlib.suppress(OSError):
        draft.chmod(stat.S_IMODE(earlier.st_mode) | adding)


def _swap(drafts: Sequence[Path], paths: Sequence[Path]) -> None:
    if len(paths) == 1:
        drafts[0].replace(paths[0])
        return
    # The first file leaves first and arrives last, so that even a crash cannot pair it with the wrong data.
    set_aside = [(path, _scratch_name(path)) for path in paths if path.exists()]
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in [*set_aside, *reversed(list(zip(drafts, paths, strict=True)))]:
            source.replace(target)
            done.append((source, target))
    except OSError:
        for source, target in reversed(done):
            target.replace(source)
        raise
    for _, earlier in set_aside:
        with contextlib.suppress(OSError):
            earlier.unlink()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C and termination back until the block is over."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = [number for number in ENDING_SIGNALS if signal.getsignal(number) is not None]
    handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")


def _cause(error: OSError) -> str:
    cause = error.strerror or str(error)
    return cause[:1].lower() + cause[1:]
