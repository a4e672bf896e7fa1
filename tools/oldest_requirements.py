"""Prints the oldest versions that pyproject.toml allows, as requirements for pip.

usage: python -m tools.oldest_requirements [EXTRA ...]
"""

import re
import sys
import tomllib
from pathlib import Path


def main(extras):
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for requirements in [project["dependencies"], *(project["optional-dependencies"][extra] for extra in extras)]:
        for requirement in requirements:
            pinned, count = re.subn(r">=([\d.]+)[^;]*", r"==\1", requirement, count=1)
            if not count:
                sys.exit(f"{requirement} has no floor.")
            print(pinned)


if __name__ == "__main__":
    main(sys.argv[1:])
