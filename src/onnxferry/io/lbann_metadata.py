"""What a model from LBANN says of itself in its metadata: where it came from, and how to feed it.

The readers here take any ONNX file's metadata, so they pass over whatever is missing or damaged.
"""

import json
from collections.abc import Mapping
from typing import Any

# One JSON object each. docs/from-lbann.md lists their fields.
PROVENANCE = "lbann.provenance"
PREPROCESSING_PREFIX = "lbann.preprocessing."
# Text. Release 0.1.0 wrote it too.
WEIGHTS = "lbann.weights"


def feeding_instructions(metadata: Mapping[str, str]) -> dict[str, list[str]]:
    """For each input that has any, the sentences that tell how to make its data."""
    instructions: dict[str, list[str]] = {}
    for name, described in _object(_parsed(metadata.get(PROVENANCE)).get("inputs")).items():
        instructions[name] = [note for note in _array(_object(described).get("notes")) if isinstance(note, str)]
    for key, text in metadata.items():
        if key.startswith(PREPROCESSING_PREFIX):
            instructions.setdefault(key.removeprefix(PREPROCESSING_PREFIX), []).extend(preprocessing_in_words(text))
    return {name: lines for name, lines in instructions.items() if lines}


def preprocessing_records(metadata: Mapping[str, str]) -> dict[str, Any]:
    """By input, the JSON object that describes its preprocessing. A damaged one is empty."""
    keys = (key for key in metadata if key.startswith(PREPROCESSING_PREFIX))
    return {key.removeprefix(PREPROCESSING_PREFIX): _parsed(metadata[key]) for key in keys}


def stated_record(text: str, layer: str) -> str | None:
    """One layer's record, from the JSON object in which `to-lbann` keeps them."""
    return json.dumps(record) if (record := _object(_parsed(text).get(layer))) else None


def preprocessing_in_words(text: str) -> list[str]:
    """`text` is what `Preprocessing.to_json` gave."""
    stored = _parsed(text)
    if not {"reader", "input_shape", "sample", "steps"} <= stored.keys():
        return []
    origin = f"LBANN's {stored['reader']} reader" + (f" ({stored['role']})" if stored.get("role") else "")
    lines = [f"Make each sample, of shape {stored['input_shape']}, as {origin} did.", f"Start from {stored['sample']}."]
    for step in map(_object, _array(stored["steps"])):
        description = step.get("description")
        if step.get("kind") == "augmentation":
            lines.append(f"Leave out {step.get('name')}, which is for training only: {description}.")
        elif step.get("kind") == "unknown" or description is None:
            lines.append(f"Unknown step: {description or 'its record is damaged'}.")
        elif step.get("in_graph"):
            lines.append(f"The graph does this itself: {description}.")
        else:
            lines.append(f"Then {description}.")
    return lines


def _parsed(text: str | None) -> dict[str, Any]:
    try:
        return _object(json.loads(text or "{}"))
    except (ValueError, RecursionError):
        return {}


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
