"""transformers' `from_pretrained`, with the weights sent straight to their device.

transformers builds the model from a `state_dict`, so renaming, merging, tying and the choice of
each weight's type remain its own. The values in that dict stand for stored tensors, and each is
read when transformers asks for it in its final type.
"""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import EllipsisType
from typing import Any

import torch
import transformers
from transformers import dynamic_module_utils, integrations, utils
from transformers.models.auto import auto_factory

from headrace import _core
from headrace._arguments import HOST, device_number, wrong_type
from headrace._errors import (
    ArgumentError,
    ArgumentTypeError,
    FormatError,
    NotFoundError,
    UnsupportedError,
)
from headrace._inspect import open_model
from headrace._loader import Loader
from headrace._wanted import Form, choose

__all__ = ["from_pretrained"]

_Options = dict[str, Any]

_HUB_DEFAULTS: _Options = {
    "cache_dir": None,
    "force_download": False,
    "local_files_only": False,
    "proxies": None,
    "revision": None,
    "subfolder": "",
    "token": None,
}
# A config would take these for itself, but the model's call has the last word on them.
_MODEL_OPTIONS = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")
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


def from_pretrained(*arguments: Any, device: Any = None, **options: Any) -> Any:
    """Gives what `model_class.from_pretrained(name, ...).to(device)` does.

        from_pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", device="cuda:0")
        from_pretrained("llama/", device="cuda:0", dtype="bfloat16")

    Args:
        arguments: A model class or an auto class, then a name on the hub or a folder, then any
            arguments of the model. Without a class, it is the config's first architecture.
        device: "cpu", "cuda:N" or a `torch.device`. A `device_map` of one device does as well.
            By default PyTorch's default device.
        options: As in transformers.

    Raises:
        UnsupportedError: For quantisation, several devices, adapters and pickles, before any
            weight is read.
    """
    model_class, name, model_arguments = _split(arguments, options)
    _refuse_options(options)
    device = _one_device(device, options.pop("device_map", None))
    loader = _loader_for(device)
    source = _Source.take_from(name, options)
    config, overrides = _take_config(model_class, source, options)
    model_class = _choose_class(model_class, config, source)
    if "text_config" in config.sub_configs and type(config.text_config) is model_class.config_class:
        config = config.get_text_config()  # The language model of a multimodal one.
    weights = _open_weights(source, config, options.pop("variant", None), loader)

    result = model_class.from_pretrained(
        None,
        *model_arguments,
        config=config,
        state_dict=weights,
        trust_remote_code=source.trust_remote_code,
        **options,
    )
    model = result[0] if options.get("output_loading_info") else result
    _set_name(model, name)
    if options.get("generation_config") is None:
        _load_generation_config(model, source, overrides)
    # Only what no file holds is still on the host: computed buffers and new heads.
    model.to(device)
    return result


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
            raise _unsupported(f"a part of {self.name!r}")
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Any:
        """Reads it to the loader's device, whichever is asked for. Threads call this at once."""
        cast = None if dtype is None else {self.name: dtype}
        wanted = choose(self.model, [self.name], None, cast, in_file_order=False)
        (tensor,), transfer = self.loader.start(self.model, wanted)
        transfer.wait()
        return tensor


@dataclass(frozen=True)
class _Source:
    """A repository on the hub, a folder or a file of weights."""

    name: str
    hub: _Options
    trust_remote_code: bool
    code_revision: str | None

    @classmethod
    def take_from(cls, name: str, options: _Options) -> "_Source":
        """Removes its arguments from `options`."""
        hub = {key: options.pop(key, default) for key, default in _HUB_DEFAULTS.items()}
        hub["subfolder"] = hub["subfolder"] or ""
        trusts = bool(options.pop("trust_remote_code", False))
        return cls(name, hub, trusts, options.pop("code_revision", None))

    def fetch(self, file: str) -> str:
        """The local path of a file. Raises `OSError` if it cannot be had."""
        if not Path(self.name).is_dir():
            return str(utils.cached_file(self.name, file, **self.hub))
        path = Path(self.name, self.hub["subfolder"], file)
        if not path.is_file():
            raise FileNotFoundError(f"there is no {str(path)!r}")
        return str(path)

    def fetch_weights(self, file: str) -> str:
        """With its shards, if it is an index."""
        path = self.fetch(file)
        if file.endswith(".json") and not Path(self.name).is_dir():
            # Index and shards must be of one commit, even if the branch moves meanwhile.
            commit = Path(path).parents[len(PurePath(self.hub["subfolder"], file).parts) - 1].name
            utils.hub.get_checkpoint_shard_files(self.name, path, **self.hub | {"revision": commit})
        return path

    def has(self, file: str) -> bool:
        """Downloads nothing."""
        access = {key: self.hub[key] for key in self.hub.keys() - {"subfolder", "force_download"}}
        path = str(PurePath(self.hub["subfolder"], file))
        with suppress(OSError):
            return bool(utils.has_file(self.name, path, **access))
        return False


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"Headrace cannot load {what}. Use transformers' own from_pretrained.")


def _split(arguments: tuple[Any, ...], options: _Options) -> tuple[Any, str, list[Any]]:
    """The class if there is one, the name, and the model's own arguments."""
    rest = list(arguments)
    model_class = rest.pop(0) if rest and isinstance(rest[0], type) else None
    if model_class and not (_is_concrete(model_class) or hasattr(model_class, "from_config")):
        raise ArgumentTypeError(f"{model_class.__name__} is not a model class of transformers")
    name = rest.pop(0) if rest else options.pop("pretrained_model_name_or_path", None)
    if not isinstance(name, str | os.PathLike):
        raise wrong_type("the model's name", "a string or a path", name)
    return model_class, os.fsdecode(name), rest


def _is_concrete(model_class: Any) -> bool:
    return isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)


def _refuse_options(options: _Options) -> None:
    for option, what in _REFUSED_OPTIONS.items():
        if options.pop(option, None) not in (None, {}):
            raise _unsupported(f"with {option}=, which is for {what}")
    if options.get("use_safetensors") is False:
        raise _unsupported("with use_safetensors=False, which is for pickles")
    if integrations.is_deepspeed_zero3_enabled():
        raise _unsupported("under DeepSpeed ZeRO-3, which is for several devices")


def _one_device(device: Any, device_map: Any) -> str:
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
        raise _unsupported(f"with a device_map that is not one device, but {sorted(places)}")
    return places.pop()


def _device_name(device: Any) -> str:
    current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    number = device_number(device, current_gpu)
    return "cpu" if number == HOST else f"cuda:{number}"


def _loader_for(device: str) -> Loader:
    """It follows the caller's stream, which merges weights and is not the reading threads' own."""
    stream = None
    if device != "cpu" and torch.cuda.is_initialized():
        _core.require_gpu(device_number(device))
        stream = torch.cuda.current_stream(device)
    return Loader("torch", device, stream, route=None, cache=None, verify=True)


def _take_config(model_class: Any, source: _Source, options: _Options) -> tuple[Any, _Options]:
    """The config, and the options that also change the generation config.

    Removes from `options` all that the config takes.
    """
    if utils.is_peft_available() and source.has(utils.ADAPTER_CONFIG_NAME):
        raise _unsupported(f"the adapter in {source.name!r}")
    config = options.pop("config", None)
    taken: _Options = {}
    if not isinstance(config, transformers.PreTrainedConfig):
        offered = {key: options[key] for key in options if key not in _MODEL_OPTIONS}
        if _is_concrete(model_class):
            reader, trust = model_class.config_class, {}
        else:
            reader = transformers.AutoConfig
            trust = {key: getattr(source, key) for key in ("trust_remote_code", "code_revision")}
        config, unused = reader.from_pretrained(
            config or source.name, return_unused_kwargs=True, **source.hub, **trust, **offered
        )
        taken = {key: options.pop(key) for key in offered if key not in unused}
    for part in (config, config.get_text_config(decoder=True)):
        if getattr(part, "quantization_config", None):
            raise _unsupported(f"{source.name!r}, whose config asks for quantisation")
    # An auto class spends these options on the config alone.
    return config, taken if _is_concrete(model_class) else {}


def _choose_class(given: Any, config: Any, source: _Source) -> Any:
    if given is None:
        chosen = _first_architecture(config, source)
    elif _is_concrete(given):
        chosen = given
    else:
        chosen = _remote_class(given, config, source) or _built_in_class(given, config)
    # An override would be called without the name, and so miss whatever else it reads.
    usual = transformers.PreTrainedModel.from_pretrained.__func__
    if getattr(chosen.from_pretrained, "__func__", None) is not usual:
        raise _unsupported(f"{chosen.__name__}, which has a from_pretrained of its own")
    return chosen


def _first_architecture(config: Any, source: _Source) -> Any:
    for name in config.architectures or []:
        if _is_concrete(found := getattr(transformers, name, None)):
            return found
    raise ArgumentError(
        f"the config of {source.name!r} names no architecture that transformers has: "
        f"{config.architectures}. Give a class first, such as AutoModel."
    )


def _built_in_class(auto_class: Any, config: Any) -> Any:
    """An auto class takes no `state_dict`, and shows its choice only by building a model."""
    with torch.device("meta"):
        return type(auto_class.from_config(copy.deepcopy(config), trust_remote_code=False))


def _remote_class(auto_class: Any, config: Any, source: _Source) -> Any:
    """The class in the model's own code, if there is one and it is trusted."""
    reference = getattr(config, "auto_map", {}).get(auto_class.__name__)
    if not (reference and source.trust_remote_code):
        return None
    found = dynamic_module_utils.get_class_from_dynamic_module(
        reference, source.name, code_revision=source.code_revision, **source.hub
    )
    found.register_for_auto_class(auto_class)
    return auto_factory.add_generation_mixin_to_remote_model(found)


def _open_weights(
    source: _Source, config: Any, variant: str | None, loader: Loader
) -> dict[str, _StoredTensor]:
    """By file and then by name, since the first floating tensor may decide the model's type."""
    extras = filter(source.has, getattr(type(config), "extra_files", ()))
    paths = [_find_weights(source, config, variant), *map(source.fetch, extras)]
    weights = {}
    for path in paths:
        model = open_model(path, None)
        files, forms = model.files(), model.forms(False, Form)
        for _, name in sorted((files[model.describe(name)[1]], name) for name in forms):
            weights[name] = _StoredTensor(model, name, forms[name].dtype, loader)
    return weights


def _find_weights(source: _Source, config: Any, variant: str | None) -> str:
    if Path(source.name).is_file():
        return source.name
    if named := getattr(config, "transformers_weights", None):
        if PurePath(named).is_absolute() or ".." in PurePath(named).parts:
            raise FormatError(f"the config of {source.name!r} names weights outside it: {named!r}")
        return source.fetch_weights(named)

    infix = f".{variant}" if variant else ""
    single, index = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
    try:
        return source.fetch_weights(single)
    except OSError as error:
        if source.has(index):
            return source.fetch_weights(index)
        for pickle in (f"pytorch_model{infix}.bin", f"pytorch_model.bin.index{infix}.json"):
            if source.has(pickle):
                raise _unsupported(f"{source.name!r}, which has only pickles ({pickle})") from None
        raise NotFoundError(f"found neither {single} nor {index}: {error}") from error


def _set_name(model: Any, name: str) -> None:
    """transformers has stored the text of the `None` that it was given."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.name_or_path == "None":
            module.name_or_path = module.config.name_or_path = name


def _load_generation_config(model: Any, source: _Source, overrides: _Options) -> None:
    if model.can_generate() and hasattr(model, "adjust_generation_fn"):
        model.adjust_generation_fn(
            generation_config=None,
            from_auto_class=False,
            from_pipeline=None,
            pretrained_model_name_or_path=source.name,
            trust_remote_code=source.trust_remote_code,
            **source.hub,
            **overrides,
        )
