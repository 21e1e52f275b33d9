"""Makes up for the safetensors headers that vLLM looks for, before it calls any loader.

It finds none for a compressed model or a URL, and then guesses in silence.
"""

from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from headrace import TensorInfo, UnsupportedError


def reconcile(config: Any, tensors: Mapping[str, TensorInfo], is_served: bool) -> None:
    """Gives a `ModelConfig` what the headers of these tensors would have, or refuses the model."""
    has_head = any(name.endswith("lm_head.weight") for name in tensors)
    if config.word_embeddings_untied_by_checkpoint and not has_head:
        raise _refusal(config, "its own files have an lm_head, and the weights given have none")
    if has_head and is_served and getattr(config.hf_config, "tie_word_embeddings", False):
        # vLLM then loads both tensors, and ties them again if they are equal.
        config.hf_config.tie_word_embeddings = False
        config.hf_config.get_text_config().tie_word_embeddings = False
        config.word_embeddings_untied_by_checkpoint = True

    fault = _quantization_fault(config) or _dtype_fault(config, tensors)
    if fault and not get_safetensors_params_metadata(config.model, revision=config.revision):
        raise _refusal(config, fault)


def _quantization_fault(config: Any) -> str | None:
    if config.quantization is None:
        return None
    update = get_quantization_config(config.quantization).maybe_update_config
    if update is QuantizationConfig.maybe_update_config and config.quantization != "torchao":
        return None
    return (
        f"for {config.quantization}, vLLM learns from safetensors headers which layers are "
        "quantised. Serve a folder of plain safetensors files, as `headrace convert "
        "--decompress` writes it"
    )


def _dtype_fault(config: Any, tensors: Mapping[str, TensorInfo]) -> str | None:
    parts = [config.hf_config, config.hf_config.get_text_config()]
    parts += [getattr(config.hf_config, f"{it}_config", None) for it in ("vision", "encoder")]
    if any(getattr(part, "dtype", None) for part in parts):
        return None
    stored = {info.dtype for info in tensors.values()} & {"float16", "bfloat16", "float32"}
    # Without headers, vLLM assumes float32.
    if "float32" in stored or stored <= {str(config.dtype).removeprefix("torch.")}:
        return None
    return (
        "its config.json has no dtype, which vLLM would take from safetensors headers. "
        f'Add "dtype": "{min(stored)}" to that file'
    )


def _refusal(config: Any, cause: str) -> UnsupportedError:
    return UnsupportedError(f"cannot load the model {config.model!r}: {cause}.")
