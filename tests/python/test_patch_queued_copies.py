"""No hook, mode or error finds a tensor whose copy `hr.patch()` has only queued."""

import collections
import contextlib
import ctypes

import patched_copies
import pytest
import torch
from patched_copies import MATRIX, WIDTH, bits, compare, describe, model, noise, outcome
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import headrace as hr
from headrace._patch import copy_queue, tally
from headrace._patch.fast_copies import fast_copies

there = patched_copies.there


def test_a_mode_of_the_programs_sees_every_copy(there):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen["functions"] += func is torch.Tensor.to
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen["operators"] += func is torch.ops.aten._to_copy.default
            return func(*args, **(kwargs or {}))

    seen = collections.Counter()
    for mode in (Functions, Operators):
        net = model()
        with hr.patch(), mode():
            net.to(there)
    assert seen == dict.fromkeys(("functions", "operators"), len(net.state_dict()))
    assert tally.take() == ({}, [("module.to", "the program traces PyTorch's calls")])


def raw_bytes(tensor):
    """Returns a function that reads the tensor's memory behind PyTorch's back."""
    address, size = tensor.data_ptr(), tensor.nbytes
    if tensor.is_cpu:
        return lambda: ctypes.string_at(address, size)
    array = tensor.detach().view(torch.uint8).__cuda_array_interface__
    memory = type("Memory", (), {"__cuda_array_interface__": array})()
    return lambda: hr.to_device(memory, "cpu").tobytes()


def test_a_hook_finds_the_bytes_in_place_however_it_looks(there):
    net, state, seen = model().to(there), model(1).state_dict(), []
    read = raw_bytes(net[0].weight)
    net[0].register_load_state_dict_post_hook(lambda *_: seen.append(read()))
    with hr.patch(), hr.record() as reports:
        net.load_state_dict(state)
    assert (seen == [bits(state["0.weight"])]) is True
    assert [report.bytes for report in reports] == [MATRIX] * 3


@pytest.mark.parametrize(
    ("act", "why"),
    [
        (lambda it, there: it.to(there, torch.int32), "some casts are not between floating types"),
        (lambda it, there: it.requires_grad_().to(there), "autograd records some copies"),
        (lambda it, there: it.mul(1j).conj().to(there), "some tensors are not plain arrays"),
    ],
)
def test_a_copy_that_is_left_to_pytorch_is_tallied_with_the_reason(there, act, why):
    expected = act(torch.ones(WIDTH, WIDTH), there)
    with fast_copies("test"):
        found = act(torch.ones(WIDTH, WIDTH), there)
    assert (describe(found) == describe(expected)) is True
    assert tally.take() == ({}, [("test", why)])


def test_any_use_of_a_tensor_waits_for_a_batch(there):
    source = noise(WIDTH, WIDTH, seed=0)
    with hr.record() as reports, fast_copies("test", batched=True):
        moved = source.to(there)
        assert not reports
        assert (bits(moved) == bits(source)) is True
        assert reports[0].bytes == MATRIX


def test_after_an_error_the_tensors_that_moved_hold_their_values(there):
    def make():
        return model().append(nn.Linear(1, 1, device="meta"))

    def move(net):
        with pytest.raises(NotImplementedError, match="to_empty"):
            net.to(there)

    assert compare(make, move, lambda net: outcome(net[:-1]))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), hr.DeviceError("no staging memory")])
def test_no_weight_is_lost_to_ctrl_c_or_to_a_failed_transfer(there, monkeypatch, error):
    class Failing:
        """Moves nothing."""

        errors = [error]  # noqa: RUF012

        def __init__(self, core):
            pass

        def wait(self):
            raise self.errors.pop() if self.errors else hr.CancelledError("cancelled")

    monkeypatch.setattr(copy_queue, "Transfer", Failing)
    monkeypatch.setattr(hr._core.Engine, "copy", lambda *_: None)
    net = model(2)
    expected = pytest.raises(type(error)) if type(error) is KeyboardInterrupt else None
    with hr.patch(), expected or contextlib.nullcontext():
        net.to(there)
    assert (outcome(net) == outcome(model(2).to(there))) is True
    assert not Failing.errors
