"""`load_state_dict` under `hr.patch()`, beside the same calls without it."""

import warnings

import patched_copies
import pytest
import torch
from machine import GPU
from patched_copies import MATRIX, WIDTH, compare, describe, model, noise, size_of, tied

from headrace._patch import tally

there = patched_copies.there


@pytest.mark.parametrize("make", [model, tied])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_loads_as_it_does_without_the_patch(there, make, dtype):
    state = model(1).state_dict()
    moved = compare(lambda: make().to(there, dtype), lambda net: net.load_state_dict(state))
    assert sum(moved) >= 3 * WIDTH * WIDTH * dtype.itemsize


def test_a_state_loads_in_a_few_large_transfers(there):
    state = model(1).state_dict()
    moved = compare(lambda: model().to(there), lambda net: net.load_state_dict(state))
    assert (len(moved), sum(moved)) == (2, size_of(model()))
    assert tally.take()[0]["load_state_dict"][0] == sum(moved)


def test_a_wrong_state_gives_pytorchs_error_and_loads_the_rest(there):
    state = model(1).state_dict()
    state |= {"1.bias": torch.ones(1), "2.bias": "text", "extra": state.pop("0.bias")}

    def load(net):
        with pytest.raises(RuntimeError) as error:
            net.load_state_dict(state)
        return str(error.value)

    assert sum(compare(lambda: model().to(there), load)) >= 3 * MATRIX


def test_assigning_a_state_copies_nothing(there):
    state = model(1).state_dict()
    assert not compare(
        lambda: model().to(there), lambda net: net.load_state_dict(state, True, True)
    )


def test_an_optimizer_resumes_as_it_does_without_the_patch(there):
    def make():
        net = model().to(there)
        net.optimizer = torch.optim.Adam(net.parameters())
        return net

    def look(net):
        states = net.optimizer.state.values()
        return [{key: describe(value) for key, value in state.items()} for state in states]

    saved = make().optimizer.state_dict()
    for index, it in enumerate(model().parameters()):
        moments = {key: noise(*it.shape, seed=len(key)) for key in ("exp_avg", "exp_avg_sq")}
        # With no GPU, only a cast makes PyTorch copy the state.
        moments = {key: it if there == GPU else it.double() for key, it in moments.items()}
        saved["state"][index] = {"step": torch.tensor(3.0), **moments}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        moved = compare(make, lambda net: net.optimizer.load_state_dict(saved), look)
    assert sum(moved) >= 6 * MATRIX
