"""Gives vLLM `--load-format headrace`. vLLM finds this module through the package's entry point.

The parameters get the values that vLLM's own loader gives them, except that a cast may change the
payload of a NaN. Stored checksums are checked wherever a whole tensor or an `.hrz` block is read.

`--model-loader-extra-config` takes vLLM's own keys, and "weights": a path or URL, as for
`headrace.load`, that replaces the served model's weights. It does not apply to a draft model or a
reload that has another path.

PyTorch's files in the model's folder, torchao's tensors, `enable_multithread_load` and
`--safetensors-load-strategy eager` are left to vLLM's own loader.
"""

import logging

__all__ = ["register"]


def register() -> None:
    """Every process of vLLM calls this, whatever its load format, so it never raises."""
    try:
        from vllm.model_executor.model_loader import register_model_loader

        from headrace.vllm._loader import HeadraceLoader

        register_model_loader("headrace")(HeadraceLoader)
    except Exception as error:
        logging.getLogger("vllm.headrace").warning(
            "--load-format headrace is not available with this vLLM: %r", error
        )
