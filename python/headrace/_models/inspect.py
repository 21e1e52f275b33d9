"""Lists a model from its headers alone."""

import os
from dataclasses import dataclass

from headrace import _core
from headrace._arguments import Path, Shape, path_bytes
from headrace._errors import warn
from headrace._io.engine import Engine, core_engine
from headrace._models.checkpoint import OWN_KEYS, read_checkpoint
from headrace._models.wanted import Form


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    dtype: str
    """As "bfloat16". For a type that only NumPy has, its description there."""
    shape: Shape
    nbytes: int
    file: str
    has_checksum: bool


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    format: str
    """One of "safetensors", "npy" and "npz"."""
    files: list[str]
    tensors: dict[str, TensorInfo]
    metadata: dict[str, str]
    ties: dict[str, str]
    """Further names, each with that of the tensor which it shares."""


def open_model(path: Path, engine: Engine | None) -> _core.Model:
    return _core.Model(path_bytes(path), core_engine(engine))


def inspect(path: Path) -> ModelInfo:
    """What `load` would find at the path. It reads only headers."""
    model = open_model(path, None)
    warn(model.warning())
    files = [os.fsdecode(file) for file in model.files()]
    tensors = {}
    for name in model.forms(False, Form):
        (dtype, shape, nbytes, numpy_type), file, has_checksum = model.describe(name)
        tensors[name] = TensorInfo(
            dtype=numpy_type or dtype,
            shape=shape,
            nbytes=nbytes,
            file=files[file],
            has_checksum=has_checksum,
        )
    metadata = {key: value for key, value in model.metadata().items() if key not in OWN_KEYS}
    ties = read_checkpoint(model).ties
    return ModelInfo(
        format=model.format(), files=files, tensors=tensors, metadata=metadata, ties=ties
    )
