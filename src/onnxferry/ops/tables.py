"""The data that tools/refresh_targets.py makes by asking the vendors' packages."""

import functools
import json
import re
from importlib import resources
from typing import Any


@functools.cache
def table(target: str) -> dict[str, Any]:
    data: dict[str, Any] = json.loads(resources.files(__package__).joinpath(f"data/{target}.json").read_bytes())
    return data


@functools.cache
def types_in(names: str) -> frozenset[str]:
    """`float seq(bool)` in the notation of schemas."""
    return frozenset(re.sub(r"(\w+)(?=\)|$)", r"tensor(\1)", name) for name in names.split())
