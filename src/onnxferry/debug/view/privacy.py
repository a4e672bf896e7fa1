"""A page is for sharing, so the folders of its author's machine are left out of it."""

import re
from collections.abc import Iterable
from pathlib import Path

from onnxferry.debug.view.boxes import Scene

_ROOT = r"(?:file://)?(?:/|[A-Za-z]:[\\/]|\\\\)"


class PathRemover:
    """Shortens each absolute path in a text to `…/name`. A node's name such as `/encoder/Add` is no path."""

    def __init__(self, scene: Scene, files: Iterable[Path]) -> None:
        places = [place for box in scene.root.walk() for place in (box.place, *box.aliases) if place]
        self._names = {place.path for place in places} | {str(wire.value.name) for wire in scene.wires}
        # Only quotes, or knowing the folder, tell where a path with spaces ends.
        folders = {
            str(folder) for file in files for each in (file.absolute(), file.resolve()) for folder in each.parents
        }
        known = "".join(f"{re.escape(folder)}|" for folder in sorted(folders, key=len, reverse=True) if " " in folder)
        quoted = rf"""(?<=["']){_ROOT}[^"'\n]+(?=["'])"""
        self._pattern = re.compile(rf"""{quoted}|(?<![\w./\\)\]<…])(?!//)(?:{known}{_ROOT})[^\s"'<>|,;()\[\]]*""")

    def __call__(self, text: object) -> str:
        return self._pattern.sub(self._shorten, str(text or ""))

    def _shorten(self, match: re.Match[str]) -> str:
        parts = [part for part in re.split(r"[\\/]", match[0]) if part]
        is_name = match[0] in self._names or match[0].rstrip(".:/") in self._names
        return match[0] if is_name or len(parts) < 2 else f"…/{parts[-1]}"
