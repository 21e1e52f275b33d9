"""vLLM's default loader, whose files Headrace reads."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.model_loader.weight_utils import record_checkpoint_files

import headrace as hr
from headrace.vllm import _headers
from headrace.vllm._plan import Plan, Weights

_logger = logging.getLogger("vllm.headrace")

_INDEX = "model.hrz.index.json"

_served_models: dict[str, str] = {}
"""The path of the model that each value of "weights" is for.

A draft model gets the same options, and nothing tells a loader which of the two it has. But vLLM
loads the served model first.
"""

if not all(hasattr(DefaultModelLoader, it) for it in ("_get_weights_iterator", "_prepare_weights")):
    raise ImportError("its default loader has changed")


class HeadraceLoader(DefaultModelLoader):  # type: ignore[misc]
    counter_before_loading_weights: float

    def __init__(self, load_config: Any) -> None:
        self._given_config = load_config
        config = copy.copy(load_config)
        config.load_format = "auto"
        options = config.model_loader_extra_config = copy.copy(config.model_loader_extra_config)
        self._weights = options.pop("weights", None) if isinstance(options, dict) else None
        if not isinstance(self._weights, str | None):
            raise hr.ArgumentTypeError(
                '"weights" in --model-loader-extra-config must be a path or a URL, not '
                f"{type(self._weights).__name__}"
            )
        super().__init__(config)
        self._plan: Plan | None = None
        self._mappable_files: list[str] = []

    def download_model(self, model_config: Any) -> None:
        if self._source_for(self.Source(model_config.model, model_config.revision)) is None:
            super().download_model(model_config)

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        path = self._source_for(self.Source(model_config.model, model_config.revision))
        if self._weights not in (None, path) and vllm_config.speculative_config is None:
            raise hr.ArgumentError(
                f'cannot load the model {model_config.model!r} from "weights": this process has '
                f"given them to {_served_models[self._weights]!r}. Use a process for each."
            )
        if path is not None:
            is_served = model_config is vllm_config.model_config
            _headers.reconcile(model_config, hr.inspect(path).tensors, is_served)
        return super().create_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        with self._planning(model, model_config):
            super().load_weights(model, model_config)

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **options: Any) -> None:
        # As in vLLM, a new loader reloads, since the experts of a rank may have changed.
        loader = HeadraceLoader(self._given_config)
        with loader._planning(model, model_config):
            DefaultModelLoader.reload_model(loader, vllm_config, model_config, model, **options)

    @contextmanager
    def _planning(self, model: Any, model_config: Any) -> Iterator[None]:
        """Puts the model's `load_weights` under a plan, and not what vLLM does around it."""
        original, was_replaced = model.load_weights, "load_weights" in vars(model)

        def load_weights(weights: Any) -> Any:
            # Quantised layers, and those that vLLM builds as their weights arrive, may hand their
            # parameters to other libraries' kernels in the midst of a load.
            is_built = not any(parameter.is_meta for parameter in model.parameters())
            with Plan(may_wait=is_built and model_config.quantization is None) as self._plan:
                return original(weights)

        model.load_weights = load_weights
        try:
            yield
        finally:
            self._plan = None
            del model.load_weights
            if was_replaced:
                model.load_weights = original

    def _prepare_weights(self, *arguments: Any, **options: Any) -> Any:
        prepared = super()._prepare_weights(*arguments, **options)
        _, files, is_safetensors, *_ = prepared
        self._mappable_files = files if is_safetensors else []
        return prepared

    def _get_weights_iterator(self, source: Any) -> Weights:
        path = self._source_for(source)
        yield from self._mapped_weights(source) if path is None else self._own_weights(source, path)
        if self._plan:  # Some models go on to rearrange their parameters.
            self._plan.finish_reads()

    def _mapped_weights(self, source: Any) -> Weights:
        """vLLM's own tensors, so that whatever is not planned is just what vLLM does."""
        weights = super()._get_weights_iterator(source)
        plan, config = self._plan, self.load_config
        if (
            plan is None
            or not self._mappable_files
            or config.safetensors_load_strategy in ("eager", "torchao")
            or config.model_loader_extra_config.get("enable_multithread_load")
        ):
            yield from weights
            return
        try:
            model = plan.open(self._mappable_files)
        except hr.Error as error:  # vLLM accepts more, such as one name in two files.
            _logger.warning("vLLM's own loader takes over from Headrace: %s", error)
            yield from weights
        else:
            yield from plan.mapped(model, weights, source.prefix)

    def _own_weights(self, source: Any, path: str | list[str]) -> Weights:
        """Those of files that vLLM cannot open, in the order that it has for safetensors."""
        plan = self._plan
        model = plan.open(path) if plan else hr.Model(path)
        if self.load_config.release_weight_page_cache:
            record_checkpoint_files([file for file in model.files if Path(file).is_file()])
        self.counter_before_loading_weights = self.counter_before_loading_weights or perf_counter()
        names = sorted(model.tensors, key=lambda name: (model.tensors[name].file, name))
        names = [name for name in names if not should_skip_weight(name, self.local_expert_ids)]
        if plan:
            weights = plan.unread(model, names)
        else:
            weights = hr.iter_tensors(path, names=names, framework="torch")
        for name, tensor in weights:
            yield source.prefix + name, tensor

    def _source_for(self, source: Any) -> str | list[str] | None:
        """What Headrace opens in place of a `Source`, or None if vLLM has files of its own."""
        weights, model = self._weights, source.model_or_path
        if weights is None or _served_models.setdefault(weights, model) != model:
            return _compressed_files(source)
        if source.subfolder or source.allow_patterns_overrides:
            raise hr.UnsupportedError(
                f'cannot load the model {model!r} from "weights": vLLM chooses its files by their '
                "names. Serve it from its own folder."
            )
        return str(weights)


def _compressed_files(source: Any) -> str | list[str] | None:
    """The `.hrz` files whose plain forms vLLM would have chosen."""
    folder = Path(source.model_or_path, source.subfolder or "")
    if not source.allow_patterns_overrides and (folder / _INDEX).exists():
        return str(folder)
    for pattern in source.allow_patterns_overrides or ["*.safetensors"]:
        plain = sorted(folder.glob(pattern))
        compressed = sorted(folder.glob(pattern.removesuffix(".safetensors") + ".hrz"))
        if plain and compressed:
            raise hr.FormatError(
                f"cannot load the model {str(folder)!r}: it has both {plain[0].name!r} and "
                f"{compressed[0].name!r}. Keep only the files of one format."
            )
        if plain or compressed:
            return list(map(str, compressed)) or None
    return None
