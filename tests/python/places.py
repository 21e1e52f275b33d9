"""A framework with a device, so that one test serves them all."""

import importlib
from typing import NamedTuple

import numpy as np
import pytest
import torch
from machine import GPU
from references import assert_same, numpy_type

import headrace as hr


class Place(NamedTuple):
    framework: str | None
    device: str

    @property
    def options(self):
        return self._asdict()

    @property
    def module(self):
        return importlib.import_module(self.framework or "headrace")

    @property
    def jax_device(self):
        return self.module.devices("cpu" if self.device == "cpu" else "gpu")[0]

    def put(self, array):
        """A copy of a NumPy array, made by the framework."""
        match self.framework:
            case None:
                return hr.to_device(array, self.device)
            case "torch":
                return torch.from_numpy(array.copy()).to(self.device)
            case "jax":
                return self.module.device_put(array, self.jax_device)
        return self.module.array(array)

    def holds(self, tensor):
        match self.framework:
            case None:
                return tensor.device == self.device.replace("cpu", "host")
            case "torch":
                return tensor.device == torch.device(self.device)
            case "jax":
                return tensor.devices() == {self.jax_device}
        return isinstance(tensor, self.module.ndarray)


def _place(framework, device, *marks):
    return pytest.param(Place(framework, device), marks=marks, id=f"{framework or 'hr'}-{device}")


NATIVE = [_place(None, "cpu"), _place(None, GPU, pytest.mark.gpu)]
NUMPY = [_place("numpy", "cpu")]
TORCH = [_place("torch", "cpu"), _place("torch", GPU, pytest.mark.real_gpu)]
CUPY = [_place("cupy", GPU, pytest.mark.real_gpu("cupy"))]
JAX = [_place("jax", "cpu"), _place("jax", GPU, pytest.mark.real_gpu)]
MUTABLE = NATIVE + NUMPY + TORCH + CUPY
EVERY = MUTABLE + JAX


def to_numpy(tensor):
    if isinstance(tensor, hr.Array):
        return tensor.numpy()
    if isinstance(tensor, torch.Tensor):
        dtype = numpy_type(str(tensor.dtype).removeprefix("torch."))
        if tensor.numel() == 0:
            return np.empty(tuple(tensor.shape), dtype)
        raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return raw.numpy().view(dtype).reshape(tuple(tensor.shape))
    return tensor.get() if type(tensor).__module__.startswith("cupy") else np.asarray(tensor)


def assert_same_model(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(to_numpy(tensors[name]), array)
