"""transformers' `from_pretrained`, with the weights sent straight to their device.

It is transformers' own call, changed as under `hr.patch()`, but only for the calling thread and
until it returns. It is tested with transformers 5.17 and 5.27, and differs in these ways:

- A `device_map` of one device counts as `device`, and needs no accelerate. So do "auto" and its
  like, with one GPU or none and without `max_memory`. New heads and computed buffers are then made
  on the host and moved, so the host's random generator initialises them.
- Only Headrace opens the weights. It runs nothing in a `.bin` file, whatever `weights_only` says,
  checks stored checksums, and fills the ties that `hr.save` recorded. Bad files raise its errors.
- On the host, weights are read at once and own their memory. `disable_mmap` has no effect.
- A model may be compressed, in `.hrz` files. A folder or a repository that has it in both formats
  is an error.
- The Hub is never asked to convert a model to safetensors.
- `trust_remote_code` is False unless it is given, and `config` may be a path for auto classes too.
"""

import contextlib
import importlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from headrace import _core
from headrace._arguments import HOST, device_number, path_bytes, wrong_type
from headrace._errors import ArgumentError, ArgumentTypeError, UnsupportedError, warn
from headrace._patch.patcher import LibraryChangedError, Patcher, in_force
from headrace._patch.transformers_loading import DropIn, drop_in, patch
from headrace.torch._offload.offload import Limits
from headrace.transformers._offloading import Recording

__all__ = ["from_pretrained"]

Options = dict[str, Any]

_AUTOMATIC_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_MODEL_OPTIONS = ("attn_implementation", "dtype", "quantization_config", "torch_dtype")
_SHARDING_OPTIONS = ("device_mesh", "distributed_config", "max_memory", "tp_plan", "tp_size")

# Calls on several threads share one set of changes. Under `hr.patch()` the same functions are
# wrapped already, and those wrappers look at `drop_in` too.
_patcher = Patcher(holds=lambda: drop_in.get() is not None and not in_force.is_set())
_calls: set[DropIn] = set()
_lock = threading.Lock()


def from_pretrained(
    *arguments: Any,
    device: Any = None,
    memory_limit: int | str | None = None,
    host_limit: int | str | None = None,
    **options: Any,
) -> Any:
    """Gives what `model_class.from_pretrained(name, ...).to(device)` does.

        from_pretrained(AutoModelForCausalLM, "distilbert/distilgpt2", device="cuda:0")
        from_pretrained("llama/", device="cuda:0", dtype="bfloat16")

    Args:
        arguments: A model class or an auto class, then a name on the Hub or a folder, then any
            arguments of the model. Without a class, it is the config's first architecture.
        device: "cpu", "cuda:N" or a `torch.device`. For a quantised model, it becomes the
            `device_map`. By default transformers places the model.
        memory_limit: Streams the weights that do not fit in this much of one device's memory, as
            `headrace.torch.offload` does. The model's attribute `offload` is that call's result.
        host_limit: As there.
        options: As in transformers.

    Raises:
        UnsupportedError: For transformers 4. Under a `memory_limit`, also for a quantised model,
            and for one in which transformers computes more weights than fit.
    """
    _require_version()
    model_class, name, model_arguments = _split_arguments(arguments, options)
    options.setdefault("trust_remote_code", False)
    device = _take_device(device, options)
    hub = {key: options[key] for key in _HUB_OPTIONS if options.get(key) is not None}
    if not _is_concrete(model_class) and isinstance(options.get("config"), str | os.PathLike):
        _read_config(options, hub)
    needs_fields = device or not model_class or memory_limit is not None
    fields = _config_fields(options.get("config") or name, hub) if needs_fields else {}
    model_class = model_class or _first_architecture(fields, name)
    if memory_limit is not None:
        recording = Recording(name, Limits.checked(device, memory_limit, host_limit))
        _require_streamable(recording, options, fields)
        with (
            recording.raising_refusals(),
            _reading_through_headrace(DropIn(None, recording.record)),
        ):
            result = model_class.from_pretrained(name, *model_arguments, **options)
        model = result[0] if options.get("output_loading_info") else result
        model.offload = recording.offload(model)
        return result
    if host_limit is not None:
        raise ArgumentError(
            "host_limit applies only to a model that streams. Give memory_limit too."
        )
    if device and _is_quantised(options, fields):
        options["device_map"], device = {"": device}, None

    with _reading_through_headrace(DropIn(device)):
        result = model_class.from_pretrained(name, *model_arguments, **options)
    if device:  # Only what no file holds is still on the host: computed buffers and new heads.
        (result[0] if options.get("output_loading_info") else result).to(device)
    return result


@contextlib.contextmanager
def _reading_through_headrace(call: DropIn) -> Iterator[None]:
    token = drop_in.set(call)
    try:
        with _lock:
            _calls.add(call)
            if len(_calls) == 1:
                try:
                    patch(_patcher, importlib.import_module("transformers.modeling_utils"))
                except LibraryChangedError as error:
                    _patcher.undo()
                    if call.record:
                        raise UnsupportedError(f"memory_limit cannot work: {error}") from None
                    warn(f"transformers reads the weights itself, and checks no checksums: {error}")
        yield
    finally:
        drop_in.reset(token)
        with _lock:
            _calls.discard(call)
            if not _calls:
                _patcher.undo()


def _require_streamable(recording: Recording, options: Options, fields: Options) -> None:
    if _is_quantised(options, fields) or options.get("gguf_file"):
        recording.refuse("it is quantised, and its weights are not the stored tensors")
    if any(options.get(key) for key in ("device_map", *_SHARDING_OPTIONS)):
        recording.refuse("it would be on several devices. Give one, by device=")


def _require_version() -> None:
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise UnsupportedError(
            f"Headrace needs transformers 5 or later, but {transformers.__version__} is installed. "
            "Upgrade it, or use transformers' own from_pretrained."
        )


def _split_arguments(arguments: tuple[Any, ...], options: Options) -> tuple[Any, str, list[Any]]:
    """The class if there is one, the name, and the model's own arguments."""
    rest = list(arguments)
    model_class = rest.pop(0) if rest and isinstance(rest[0], type) else None
    if model_class and not (_is_concrete(model_class) or hasattr(model_class, "from_config")):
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
    name = os.fsdecode(_core.without_file_scheme(os.fsencode(name)))
    _core.local_path(path_bytes(name))  # transformers would quote the secrets of a URL.
    return model_class, name, rest


def _is_concrete(model_class: Any) -> bool:
    return isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)


def _take_device(device: Any, options: Options) -> str | None:
    """The one device that was asked for. A `device_map` of that alone leaves `options`."""
    device_map = options.get("device_map")
    if device_map is None:
        return None if device is None else _device_name(device)
    if device is not None:
        raise ArgumentError("give either device or device_map, not both")
    if any(options.get(key) for key in _SHARDING_OPTIONS):
        return None
    if isinstance(device_map, Mapping):
        places = {it if it == "disk" else _device_name(it) for it in device_map.values()}
    elif device_map in _AUTOMATIC_MAPS:
        places = {f"cuda:{number}" for number in range(torch.cuda.device_count())} or {"cpu"}
    elif device_map == "cuda":
        places = {_device_name(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")}
    else:
        places = {_device_name(device_map)}
    if len(places) != 1 or "disk" in places:
        return None
    del options["device_map"]
    return str(places.pop())


def _device_name(device: Any) -> str:
    current_gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if (number := device_number(device, current_gpu)) == HOST:
        return "cpu"
    _core.require_gpu(number)
    return f"cuda:{number}"


def _read_config(options: Options, hub: Options) -> None:
    """An auto class would ignore a path. The options that the config takes leave `options`."""
    kept = (*_HUB_OPTIONS, *_MODEL_OPTIONS, "config", "trust_remote_code")
    offered = {key: options.pop(key) for key in options.keys() - kept}
    trust = {"trust_remote_code": options["trust_remote_code"]}
    options["config"], unused = transformers.AutoConfig.from_pretrained(
        options["config"], return_unused_kwargs=True, **hub, **trust, **offered
    )
    options.update({key: value for key, value in offered.items() if key in unused})


def _config_fields(config: Any, hub: Options) -> Options:
    """Of a config, or of a model by its name. An adapter has no config, and so no fields."""
    if isinstance(config, transformers.PreTrainedConfig):
        return dict(config.to_dict())
    with contextlib.suppress(OSError):  # `from_pretrained` raises a better error.
        return dict(transformers.PreTrainedConfig.get_config_dict(config, **hub)[0])
    return {}


def _is_quantised(options: Options, fields: Options) -> bool:
    places = (options, fields, fields.get("text_config") or {})
    return any(each.get("quantization_config") is not None for each in places)


def _first_architecture(fields: Options, name: str) -> Any:
    architectures = fields.get("architectures")
    for architecture in architectures or []:
        if _is_concrete(found := getattr(transformers, architecture, None)):
            return found
    raise ArgumentError(
        f"the config of {name!r} names no architecture that transformers has: {architectures}. "
        "Give a class first, such as AutoModel."
    )
