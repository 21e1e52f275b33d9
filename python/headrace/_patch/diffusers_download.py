"""Lets diffusers choose among the compressed files of a Hub pipeline, as among plain ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from headrace._patch.patcher import Patcher, require

Original = Callable[..., Any]


def patch(patcher: Patcher, module: ModuleType) -> None:
    require(module, "_get_ignore_patterns", ["model_filenames"])
    patcher.wrap(module, "filter_model_files", _model_files)
    patcher.wrap(module, "_get_ignore_patterns", _ignore_patterns)
    patcher.wrap(module, "variant_compatible_siblings", _files_of_variant)


def _model_files(original: Original, filenames: Iterable[str]) -> list[str]:
    stored = _by_plain_name(filenames)
    return [stored[name] for name in original(list(stored))]


def _ignore_patterns(
    original: Original, passed: Any, folders: Any, model_filenames: Any, *args: Any, **kwargs: Any
) -> Any:
    names = type(model_filenames)(_by_plain_name(model_filenames).keys())
    return original(passed, folders, names, *args, **kwargs)


def _files_of_variant(original: Original, filenames: Any, *args: Any, **kwargs: Any) -> Any:
    stored = _by_plain_name(filenames)
    choices = original(set(stored), *args, **kwargs)
    return tuple({stored[name] for name in chosen} for chosen in choices)


def _by_plain_name(names: Iterable[str]) -> dict[str, str]:
    """Of a file that is there in both formats, the plain one counts."""
    from headrace._patch.compressed_files import is_compressed

    plain = {name: name for name in names}
    for name in list(filter(is_compressed, plain)):
        plain.setdefault(".safetensors".join(name.rsplit(".hrz", 1)), plain.pop(name))
    return plain
