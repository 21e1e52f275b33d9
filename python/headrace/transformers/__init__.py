"""transformers' `from_pretrained`, with the weights sent straight to their device.

transformers builds the model from a `state_dict`, so renaming, merging, tying and the choice of
each weight's type remain its own. The values in that dict stand for stored tensors, and each is
read when transformers asks for it in its final type.

It is tested with transformers 5.17 and 5.27, and differs from their own call in these ways:

- `device_map` must come to one device, and needs no accelerate. "auto" and its like take the only
  GPU, or the host if there is none.
- These raise `UnsupportedError`: a `device_map` with several devices, "auto" with several GPUs,
  `max_memory`, `tp_plan`, `tp_size`, `device_mesh`, `distributed_config`, DeepSpeed ZeRO-3,
  quantisation, `gguf_file`, adapters, `state_dict`, and a class with its own `from_pretrained`,
  such as CSM or RAG.
- A model with only `.bin` files is read from those, and no conversion on the hub is looked for or
  asked for. Nothing in them is run, whatever `weights_only` says.
- A model may be compressed, in `.hrz` files. A folder or a repository that has it in both formats
  is an error.
- `trust_remote_code` is False unless it is given. A model's own code is used only through an auto
  class.
- `config` may be a path for auto classes too.
- `dtype="auto"` takes the config's type, or else that of the first floating weight. A `dtype` in
  the index's metadata is ignored.
- New heads and computed buffers are made on the host and then moved, so the host's random
  generator initialises them.
- The model's constructor does not see the name. `name_or_path` is set afterwards.
- Ties that `hr.save` recorded are filled too.
- On the host, weights are read at once and own their memory. `disable_mmap` and `tqdm_class` have
  no effect.
- Bad files raise Headrace's errors. Stored checksums are checked, and the index decides which shard
  gives a tensor.
"""

from typing import Any

import transformers

from headrace.transformers._arguments import (
    Options,
    one_device,
    refuse_options,
    require_version,
    split_arguments,
)
from headrace.transformers._classes import choose_class, take_config
from headrace.transformers._source import Source
from headrace.transformers._weights import loader_for, open_weights, weight_files

__all__ = ["from_pretrained"]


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
        UnsupportedError: For quantisation, several devices, adapters and transformers 4,
            before any weight is read.
    """
    require_version()
    model_class, name, model_arguments = split_arguments(arguments, options)
    refuse_options(options)
    device = one_device(device, options.pop("device_map", None))
    loader = loader_for(device)
    source = Source.take_from(name, options)
    if options.get("config") is None:
        source = source.at_commit_of_config()
    config, overrides = take_config(model_class, source, options)
    model_class = choose_class(model_class, config, source)
    if "text_config" in config.sub_configs and type(config.text_config) is model_class.config_class:
        config = config.get_text_config()  # The language model of a multimodal one.
    files = weight_files(options.pop("variant", None), options.pop("use_safetensors", None))
    weights = open_weights(source, config, files, loader)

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


def _set_name(model: Any, name: str) -> None:
    """transformers has stored the text of the `None` that it was given."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.name_or_path == "None":
            module.name_or_path = module.config.name_or_path = name


def _load_generation_config(model: Any, source: Source, overrides: Options) -> None:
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
