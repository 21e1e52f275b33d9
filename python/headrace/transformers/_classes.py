"""The config and the model's class, chosen as transformers would."""

import copy
from typing import Any

import torch
import transformers
from transformers import dynamic_module_utils, utils
from transformers.models.auto import auto_factory

from headrace._errors import ArgumentError
from headrace.transformers._arguments import Options, is_concrete, unsupported
from headrace.transformers._source import Source

# A config would take these for itself, but the model's call has the last word on them.
_MODEL_OPTIONS = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")


def take_config(model_class: Any, source: Source, options: Options) -> tuple[Any, Options]:
    """The config, and the options that also change the generation config.

    Removes from `options` all that the config takes.
    """
    if utils.is_peft_available() and source.has(utils.ADAPTER_CONFIG_NAME):
        raise unsupported(f"the adapter in {source.name!r}")
    config = options.pop("config", None)
    taken: Options = {}
    if not isinstance(config, transformers.PreTrainedConfig):
        offered = {key: options[key] for key in options if key not in _MODEL_OPTIONS}
        if is_concrete(model_class):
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
            raise unsupported(f"{source.name!r}, whose config asks for quantisation")
    # An auto class spends these options on the config alone.
    return config, taken if is_concrete(model_class) else {}


def choose_class(given: Any, config: Any, source: Source) -> Any:
    if given is None:
        chosen = _first_architecture(config, source)
    elif is_concrete(given):
        chosen = given
    else:
        chosen = _remote_class(given, config, source) or _built_in_class(given, config)
    # An override would be called without the name, and so miss whatever else it reads.
    usual = transformers.PreTrainedModel.from_pretrained.__func__
    if getattr(chosen.from_pretrained, "__func__", None) is not usual:
        raise unsupported(f"{chosen.__name__}, which has a from_pretrained of its own")
    return chosen


def _first_architecture(config: Any, source: Source) -> Any:
    for name in config.architectures or []:
        if is_concrete(found := getattr(transformers, name, None)):
            return found
    raise ArgumentError(
        f"the config of {source.name!r} names no architecture that transformers has: "
        f"{config.architectures}. Give a class first, such as AutoModel."
    )


def _built_in_class(auto_class: Any, config: Any) -> Any:
    """An auto class takes no `state_dict`, and shows its choice only by building a model."""
    with torch.device("meta"):
        return type(auto_class.from_config(copy.deepcopy(config), trust_remote_code=False))


def _remote_class(auto_class: Any, config: Any, source: Source) -> Any:
    """The class in the model's own code, if there is one and it is trusted."""
    reference = getattr(config, "auto_map", {}).get(auto_class.__name__)
    if not (reference and source.trust_remote_code):
        return None
    found = dynamic_module_utils.get_class_from_dynamic_module(
        reference, source.name, code_revision=source.code_revision, **source.hub
    )
    found.register_for_auto_class(auto_class)
    return auto_factory.add_generation_mixin_to_remote_model(found)
