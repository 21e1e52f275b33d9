"""Small modules for the tests of `headrace.torch.offload`."""

import pytest
import torch
from torch import nn

import headrace as hr

WIDTH = 128
LAYER = 4 * WIDTH * (WIDTH + 1)
"""The bytes of a linear layer."""


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu("torch"))])
def on(request):
    return request.param


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Stack(nn.Module):
    """It runs its layers in any order."""

    def __init__(self, count=12, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            x = x + self.layers[index](x).tanh()
        return x


def saved(build, path, on="cpu", **options):
    """A module with values, and one like it on the meta device."""
    torch.manual_seed(0)
    module = build().eval()
    hr.save(module, path, **options)
    with torch.device("meta"):
        empty = build().eval()
    return module.to(on), empty


def inputs(on="cpu", width=WIDTH):
    return torch.randn(3, width, device=on)
