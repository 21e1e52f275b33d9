"""Reads `framework=` and `device=`, and makes tensors there."""

import sys
from typing import Any

from headrace import _core
from headrace._arguments import HOST, device_number, text
from headrace._errors import ArgumentError, UnsupportedError
from headrace._io.transfer import Transfer
from headrace._memory.frameworks import framework_named
from headrace._memory.frameworks.numpy import NumPy
from headrace._memory.frameworks.torch import Torch
from headrace._models.loader import Loader
from headrace._models.wanted import Wanted
from headrace.safetensors._errors import SafetensorError, raising


class Target:
    def __init__(self, framework: str, device: Any) -> None:
        with raising(SafetensorError, instead_of=(ArgumentError, UnsupportedError)):
            self.framework = framework_named(text(framework, "framework"))
            # To the original, a bare "cuda" is the first GPU and not the current one.
            self._device = HOST if device is None else device_number(device, current_gpu=0)
            if not self.framework.has_gpu:
                self.framework.require_device(self._device)
        self.is_host = self._device == HOST
        self.is_torch = isinstance(self.framework, Torch)
        self.has_strides = isinstance(self.framework, Torch | NumPy)
        place = "host" if self.is_host else self._device
        self._loader = Loader(framework, place, stream=None, route=None, cache=None, verify=True)

    def start(self, model: _core.Model, wanted: Wanted) -> tuple[list[Any], Transfer]:
        with raising(SafetensorError, instead_of=(UnsupportedError,)):
            return self._loader.start(model, wanted)

    def circumstances(self) -> object:
        """What a tensor made now would be bound to: its allocator's stream, and inference mode."""
        is_inference = self.is_torch and sys.modules["torch"].is_inference_mode_enabled()
        return self.framework.current_stream(self._device), is_inference
