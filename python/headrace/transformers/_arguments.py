"""Reads and refuses the arguments."""

import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import integrations

from headrace import _core
from headrace._arguments import HOST, device_number, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError, UnsupportedError

Options = dict[str, Any]
_REFUSED_OPTIONS = {
    "adapter_kwargs": "adapters",
    "device_mesh": "several devices",
    "distributed_config": "several devices",
    "gguf_file": "GGUF files",
    "max_memory": "several devices",
    "quantization_config": "quantisation",
    "state_dict": "weights that are in memory already",
    "tp_plan": "several devices",
    "tp_size": "several devices",
}
_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"Headrace cannot load {what}. Use transformers' own from_pretrained.")


def require_version() -> None:
    """Before version 5, transformers takes only real tensors in a `state_dict`."""
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise UnsupportedError(
            f"Headrace needs transformers 5 or later, but {transformers.__version__} is installed. "
            "Upgrade it, or use transformers' own from_pretrained."
        )


def split_arguments(arguments: tuple[Any, ...], options: Options) -> tuple[Any, str, list[Any]]:
    """The class if there is one, the name, and the model's own arguments."""
    rest = list(arguments)
    model_class = rest.pop(0) if rest and isinstance(rest[0], type) else None
    if model_class and not (is_concrete(model_class) or hasattr(model_class, "from_config")):
        raise ArgumentTypeError(f"{model_class.__name__} is not a model class of transformers")
    name = rest.pop(0) if rest else options.pop("pretrained_model_name_or_path", None)
    if not isinstance(name, str | os.PathLike):
        raise wrong_type("the model's name", "a string or a path", name)
    if _core.is_hub_url(os.fsencode(name)):
        place = _core.parse_hub_url(os.fsdecode(name))[0]
        if place.type != "model":
            raise ArgumentError(f"transformers loads models, and this is a {place.type}")
        if place.revision != "main":
            options["revision"] = place.revision
        if place.path:
            options["subfolder"] = place.path
        name = place.repository
    return model_class, os.fsdecode(_core.without_file_scheme(os.fsencode(name))), rest


def is_concrete(model_class: Any) -> bool:
    return isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)


def refuse_options(options: Options) -> None:
    for option, what in _REFUSED_OPTIONS.items():
        if options.pop(option, None) not in (None, {}):
            raise unsupported(f"with {option}=, which is for {what}")
    if integrations.is_deepspeed_zero3_enabled():
        raise unsupported("under DeepSpeed ZeRO-3, which is for several devices")


def one_device(device: Any, device_map: Any) -> str:
    if device_map is None:
        return _device_name(torch.get_default_device() if device is None else device)
    if device is not None:
        raise ArgumentError("give either device or device_map, not both")
    if isinstance(device_map, Mapping):
        places = {
            place if place == "disk" else _device_name(place) for place in device_map.values()
        }
    elif device_map in _AUTOMATIC_MAPS:
        places = {f"cuda:{number}" for number in range(torch.cuda.device_count())} or {"cpu"}
    elif device_map == "cuda":
        places = {f"cuda:{os.environ.get('LOCAL_RANK', 0)}"}
    else:
        places = {_device_name(device_map)}
    if len(places) != 1 or "disk" in places:
        raise unsupported(f"with a device_map that is not one device, but {sorted(places)}")
    return places.pop()


def _device_name(device: Any) -> str:
    current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    number = device_number(device, current_gpu)
    return "cpu" if number == HOST else f"cuda:{number}"
