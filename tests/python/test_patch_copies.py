"""`Module.to` under `hr.patch()`, beside the same calls without it."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import patched_copies
import pytest
import torch
from machine import GPU
from patched_copies import (
    MATRIX,
    WIDTH,
    compare,
    model,
    noise,
    size_of,
    tied,
)
from torch import nn

import headrace as hr
from headrace._patch import copy_queue, tally

there = patched_copies.there


on_gpu = pytest.mark.parametrize("there", [GPU], indirect=True)


def test_a_module_moves_in_a_few_large_transfers_which_the_tally_counts(there):
    moved = compare(model, lambda net: net.to(there))
    assert (len(moved), sum(moved)) == (2, size_of(model()))
    sped_up, not_sped_up = tally.take()
    assert (sped_up["module.to"][0], not_sped_up) == (sum(moved), [])


def with_gradients():
    net = model()
    for seed, parameter in enumerate(net.parameters()):
        parameter.grad = noise(*parameter.shape, seed=seed)
    return net


def with_odd_tensors():
    net = model()
    net[1].weight = nn.Parameter(net[1].weight.detach().t(), requires_grad=False)
    whole = noise(3, WIDTH, WIDTH, seed=9)
    odd = {
        "first": whole[0],
        "overlapping": whole[:2],
        "gaps": whole[:, :, ::2],
        "expanded": whole[0, 0].expand(WIDTH, WIDTH),
        "empty": whole[:0],
        "mask": whole[0] > 0,
        "sparse": torch.eye(3).to_sparse(),
        "conjugate": torch.arange(4.0).mul(1j).conj(),
        "tracked": torch.ones(3, requires_grad=True),
    }
    for name, tensor in odd.items():
        net[2].register_buffer(name, tensor)
    return net


class Marked(nn.Parameter):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs).flip(0)


def with_subclass():
    net = model()
    net[1].weight = Marked(net[1].weight.detach())
    return net


def with_rnn():
    torch.manual_seed(0)
    return nn.ModuleList([model(), nn.LSTM(32, 32)])


def with_parametrization():
    net = model()
    nn.utils.parametrize.register_parametrization(net[0], "weight", nn.Identity())
    return net


def with_a_list_called_modules():
    net = model()
    net.modules = list(net)
    return net


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("make", "reasons"),
    [
        (with_gradients, []),
        (with_odd_tensors, ["some tensors are strided"]),
        (with_subclass, ["some tensors are of a subclass"]),
        (with_rnn, []),
        (with_parametrization, []),
        (with_a_list_called_modules, []),
    ],
)
def test_any_module_moves_as_it_does_without_the_patch(there, make, reasons):
    assert sum(compare(make, lambda net: net.to(there))) >= 2 * MATRIX
    assert tally.take()[1] == [("module.to", why) for why in reasons]
    if there == GPU:
        assert sum(compare(lambda: make().to(GPU), lambda net: net.to("cpu"))) >= 2 * MATRIX


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"dtype": torch.float64},
        {"memory_format": torch.channels_last},
    ],
    ids=str,
)
def test_casts_and_layouts_are_pytorchs_own(there, options):
    assert compare(model, lambda net: net.to(there, **options))
    if there == GPU:
        assert compare(model, lambda net: net.to(GPU, non_blocking=True, **options))
        assert compare(lambda: model().to(GPU), lambda net: net.to("cpu", **options))


@contextlib.contextmanager
def future(name):
    setter = getattr(torch.__future__, f"set_{name}_module_params_on_conversion")
    setter(True)
    try:
        yield
    finally:
        setter(False)


@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: future("swap"),
        lambda: future("overwrite"),
    ],
    ids=["inference", "default device", "swap", "overwrite"],
)
def test_pytorchs_settings_hold(there, setting):
    def move(net):
        with setting():
            return net.to(there)

    assert sum(compare(with_gradients, move)) >= 6 * MATRIX


def test_the_old_tensors_are_freed_but_not_by_the_caller(there):
    net, array, freed_by = model(), np.ones((WIDTH, WIDTH), "float32"), []
    net[0].weight.data = torch.from_numpy(array)
    weakref.finalize(array, lambda: freed_by.append(threading.current_thread().name))
    del array
    with hr.patch():
        net.to(there)
    copy_queue._releaser.wait()
    assert freed_by == ["headrace-release"]


def test_small_modules_many_small_tensors_and_single_ones_are_left_to_pytorch(there):
    with hr.patch(), hr.record() as reports:
        nn.Linear(100, 100).to(there)
        nn.ParameterList(torch.ones(WIDTH, 16) for _ in range(128)).to(there)
        model()[0].weight.to(there)
        assert "to" not in vars(torch.Tensor)
    assert not reports
    assert tally.take() == ({}, [])


@pytest.mark.real_gpu
@on_gpu
def test_cuda_and_cpu_keep_ties_and_the_batch(there):
    size = size_of(model()) - MATRIX
    for move in (lambda net: net.cuda(), lambda net: net.cuda(0), lambda net: net.to("cuda")):
        assert sum(compare(tied, move)) == size
    assert sum(compare(lambda: tied().cuda(), lambda net: net.cpu())) == size


@pytest.mark.real_gpu
@on_gpu
def test_pinned_memory_is_left_to_pytorch(there):
    def to_pinned(net):
        net.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return net

    assert not compare(lambda: model().cuda(), to_pinned)
    assert not compare(lambda: to_pinned(model().cuda()), lambda net: net.cuda())


@pytest.mark.real_gpu
@on_gpu
def test_a_move_follows_the_current_stream(there):
    def change_and_move(net):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            net[0].weight.data.fill_(1)
            return net.cpu()

    assert compare(lambda: model().cuda(), change_and_move)


@pytest.mark.real_gpu
@on_gpu
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64, "non_blocking": True}], ids=str)
def test_a_move_takes_no_more_of_pytorchs_gpu_memory(there, options):
    peaks = []
    for setting in (contextlib.nullcontext, hr.patch):
        gc.collect()
        torch.cuda.empty_cache()  # A cached block that is a little too large would count in full.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with setting():
            model().to(GPU, **options)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= peaks[0]
