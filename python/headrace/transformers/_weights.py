"""The stored weights, as values of a `state_dict` that are read on demand."""

from dataclasses import dataclass
from pathlib import Path, PurePath
from types import EllipsisType
from typing import Any

import torch

from headrace import _core
from headrace._arguments import device_number, path_bytes
from headrace._errors import ArgumentError, FormatError, NotFoundError, warn
from headrace._memory.dtypes import dtype_name
from headrace._models.loader import Loader, LoadOptions
from headrace._models.model import Model
from headrace.transformers._arguments import unsupported
from headrace.transformers._source import Source

_CAST_ALIKE = {torch.float32, torch.float16, torch.bfloat16}
"""Between these, a load casts as PyTorch does. PyTorch rounds float64 twice, and clamps float8."""


@dataclass(frozen=True)
class _StoredTensor:
    """As much of a tensor as transformers uses: its type, and `tensor[...].to(device, dtype)`.

    A real tensor would not do. Without a `device_map` transformers moves it to the host, and with
    one it needs accelerate and reserves the model's size on the GPU a second time.
    """

    model: _core.Model
    name: str
    stored_as: str
    loader: Loader

    @property
    def dtype(self) -> Any:
        return getattr(torch, self.stored_as)

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)

    def __getitem__(self, whole: EllipsisType) -> "_StoredTensor":
        if whole is not Ellipsis:
            raise unsupported(f"a part of {self.name!r}")
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Any:
        """Reads it to the loader's device, whichever is asked for. Threads call this at once."""
        is_cast_alike = {self.dtype, dtype} <= _CAST_ALIKE
        selection = _core.Selection(self.model)
        selection.add(self.name, (), dtype_name(dtype) if is_cast_alike else None)
        (tensor,), transfer = self.loader.start(self.model, selection)
        transfer.wait()
        if dtype is None or tensor.dtype == dtype:
            return tensor
        if (stream := self.loader.stream) is None:
            return tensor.to(dtype)
        with self.loader.framework.making_current(stream):
            return tensor.to(dtype)


def loader_for(device: str) -> Loader:
    """It follows the caller's stream, which merges weights and is not the reading threads' own."""
    stream = None
    if device != "cpu" and torch.cuda.is_initialized():
        _core.require_gpu(device_number(device))
        stream = torch.cuda.current_stream(device)
    return Loader(LoadOptions(device, "torch", casting="unsafe", stream=stream))


def weight_files(variant: str | None, use_safetensors: bool | None) -> list[str]:
    """The names that the weights may have, in transformers' order of preference."""
    infix = f".{variant}" if variant else ""
    safetensors = [f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"]
    safetensors += [f"model{infix}.hrz", f"model.hrz.index{infix}.json"]
    pytorch = [f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"]
    if use_safetensors is None:
        return safetensors + pytorch
    return safetensors if use_safetensors else pytorch


def open_weights(
    source: Source, config: Any, files: list[str], loader: Loader
) -> dict[str, _StoredTensor]:
    """In transformers' order, since the first floating tensor may decide the model's type."""
    extras = filter(source.has, getattr(type(config), "extra_files", ()))
    paths = [_find_weights(source, config, files), *map(source.fetch, extras)]
    weights = {}
    for path in paths:
        model = Model(path)._open()
        warn(model.warning())
        parts = model.files()
        is_sorted = model.format() in ("safetensors", "hrz")
        names = sorted(model.names()) if is_sorted else model.names()
        for spec in sorted(map(model.at, names), key=lambda it: parts[it.file]):
            weights[spec.name] = _StoredTensor(model, spec.name, spec.dtype, loader)
        weights |= {tied: weights[name] for tied, name in model.ties()}
    return weights


def _find_weights(source: Source, config: Any, files: list[str]) -> str:
    if Path(source.name).is_file():
        return source.name
    if named := getattr(config, "transformers_weights", None):
        if PurePath(named).is_absolute() or ".." in PurePath(named).parts:
            raise FormatError(f"the config of {source.name!r} names weights outside it: {named!r}")
        files = [named, *{_core.compressed_name(named)} - {named}]

    if Path(source.name).is_dir():
        folder = Path(source.name, source.hub["subfolder"])
        files = _core.in_one_format(path_bytes(folder), files)
    else:
        _require_one_format(source, files)
    try:
        return source.fetch_weights(files[0])
    except OSError as error:
        # If the first is there and only its download failed, no other may take its place.
        if other := next(filter(source.has, files), None):
            return source.fetch_weights(other)
        raise NotFoundError(f"found neither {' nor '.join(files)}: {error}") from error


def _require_one_format(repository: Source, files: list[str]) -> None:
    """An upload deletes nothing, so a model that has changed its format leaves stale weights."""
    plain = [file for file in files if _core.compressed_name(file) != file]
    compressed = next(filter(repository.has, map(_core.compressed_name, plain)), None)
    if compressed and (rival := next(filter(repository.has, plain), None)):
        raise ArgumentError(
            f"cannot load {repository.name!r}: it holds a model in both formats, as {rival!r} and "
            f"as {compressed!r}. Remove the one that is stale."
        )
