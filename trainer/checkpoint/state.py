"""`Progress` as JSON and safetensors, so that reading it can run no code."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from trainer.progress import Batch, PoolState, Progress
from trainer.score import Score
from trainer.types import Group, Sample, Trajectory

STRUCTURE = "state.json"
ARRAYS = "state.safetensors"

# These names and the classes' fields are part of the checkpoint format.
_CLASSES: dict[str, Any] = {
    kind.__name__: kind for kind in (Progress, PoolState, Batch, Group, Trajectory, Score, Sample)
}


class Encoded(NamedTuple):
    files: dict[str, bytes]
    digest: bytes
    """Leaves out the timings, which change even where no work was done."""


def encode_progress(progress: Progress) -> Encoded:
    """All arrays of a type go end to end, and each is known by its span."""
    arrays: dict[str, list[Any]] = {}
    sizes: dict[str, int] = {}
    spans: dict[int, list[Any]] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in spans:
                kind = value.dtype.name
                spans[id(value)] = [kind, sizes.get(kind, 0), len(value)]
                sizes[kind] = sizes.get(kind, 0) + len(value)
                arrays.setdefault(kind, []).append(value)
            return {"array": spans[id(value)]}
        if dataclasses.is_dataclass(value):
            fields = {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {type(value).__name__: fields}
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, list):
            return [encode(item) for item in value]
        return {"dict": value} if isinstance(value, dict) else value

    structure = encode(progress)
    joined = safetensors.numpy.save({kind: np.concatenate(parts) for kind, parts in arrays.items()})
    digest = hashlib.sha256(joined)
    digest.update(json.dumps(structure[Progress.__name__] | {"metrics": None}).encode())
    return Encoded({STRUCTURE: json.dumps(structure).encode(), ARRAYS: joined}, digest.digest())


def read_schedule(folder: Path) -> tuple[str, int] | None:
    """The run's id and its schedule's horizon, from a checkpoint that is not verified. None if it is damaged."""
    try:
        fields = json.loads((folder / STRUCTURE).read_bytes())[Progress.__name__]
        return fields["run_id"], fields["horizon_steps"]
    except (OSError, ValueError, KeyError):
        return None


def read_progress(folder: Path) -> Progress:
    arrays = safetensors.numpy.load((folder / ARRAYS).read_bytes())

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "array":
            kind, start, length = content
            return arrays[kind][start : start + length].copy()
        if tag == "tuple":
            return tuple(decode(content))
        if tag == "dict":
            return content
        return _CLASSES[tag](**{name: decode(item) for name, item in content.items()})

    progress: Progress = decode(json.loads((folder / STRUCTURE).read_bytes()))
    return progress
