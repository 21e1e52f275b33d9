"""Runs copies of a module with and without `hr.patch()`.

Without a GPU, "cpu:0" stands in for one: PyTorch copies a tensor that is sent there.
"""

import collections

import numpy as np
import pytest
import torch
from machine import GPU
from torch import nn

import headrace as hr
from headrace._patch import copy_queue, module_copies, tally

WIDTH = 1024
MATRIX = 4 * WIDTH * WIDTH


@pytest.fixture(params=["cpu:0", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def there(request, monkeypatch):
    monkeypatch.setattr(module_copies, "_WORTH_STARTING", MATRIX)
    monkeypatch.setattr(module_copies, "_WORTH_QUEUING", MATRIX // 64)
    monkeypatch.setattr(copy_queue, "_FIRST_BATCH", 2 * MATRIX)
    monkeypatch.setattr(copy_queue, "SMALL", MATRIX // 2)
    if request.param != GPU:
        monkeypatch.setattr(module_copies, "crosses_pcie", lambda *types: types == ("cpu", "cpu"))
    tally.take()
    return request.param


def noise(*shape, seed):
    """Any bits at all, so NaN of every kind too."""
    words = np.random.default_rng(seed).integers(-(2**31), 2**31, shape, dtype="int32")
    return torch.from_numpy(words.view("float32")).clone()


def model(seed=0):
    with torch.device("meta"):
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        net = nn.Sequential(*layers, nn.BatchNorm1d(7), nn.Conv2d(3, 5, 3))
    state = {
        name: noise(*it.shape, seed=(seed, i)) if it.ndim else torch.tensor(seed)
        for i, (name, it) in enumerate(net.state_dict().items())
    }
    net.load_state_dict(state, assign=True)
    return net


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def describe(tensor):
    if tensor is None:
        return None
    strides = tensor.stride() if tensor.layout == torch.strided else None
    version = None if tensor.is_inference() else tensor._version
    flags = tensor.requires_grad, version, strides and tensor.is_pinned()
    return type(tensor), tensor.device, tensor.dtype, tensor.shape, strides, flags, bits(tensor)


def outcome(net):
    parameters = dict(net.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(net.named_buffers(remove_duplicate=False))
    tensors |= {f"{name}.grad": it.grad for name, it in parameters.items()}
    ties = collections.defaultdict(list)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.layout == torch.strided:
            ties[tensor.untyped_storage().data_ptr()].append(name)
    return {name: describe(it) for name, it in tensors.items()}, list(ties.values())


def compare(make, act, look=outcome):
    """Requires the same outcome with and without the patch. Returns each transfer's bytes."""
    plain, patched = make(), make()
    expected = act(plain)
    with hr.patch(), hr.record() as reports:
        found = act(patched)
        seen = look(patched)
    assert (seen == look(plain)) is True  # pytest would take minutes to explain a difference.
    assert (found is patched) if expected is plain else (found == expected)
    return [report.bytes for report in reports]


def size_of(net):
    return sum(tensor.nbytes for tensor in net.state_dict().values())


def tied():
    net = model()
    net[2].weight = net[0].weight
    return net
