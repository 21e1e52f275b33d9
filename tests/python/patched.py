"""Runs a library's load with and without `hr.patch()`."""

import gc
import warnings
from typing import NamedTuple

import pytest
import torch
from machine import GPU

import headrace as hr
from headrace._patch import read_queue, tally
from headrace._patch.lazy_tensor import LazyTensor


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def device_as_a_gpu(request, monkeypatch):
    """On the host the libraries keep their mappings, so there it is made to take a GPU's path."""
    if request.param == "cpu":
        monkeypatch.setattr(read_queue, "MAPPED_PLACES", {"disk"})
    return request.param


class Outcome(NamedTuple):
    ours: object
    theirs: object
    bytes: int
    """What went through the engine."""
    reasons: list[str]


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def traits_of(model):
    """Each tensor's bits, what else a program can see of it, and the name that it is tied to."""
    firsts = {}
    return {
        name: (
            (type(it), it.dtype, it.device, it.shape, it.stride(), it.requires_grad),
            (it.is_inference(), firsts.setdefault(id(it), name)),
            None if it.is_meta else _bytes_of(getattr(it, "_local_tensor", it)),
        )
        for name, it in tensors_of(model).items()
    }


def _bytes_of(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def observed(load):
    torch.manual_seed(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")  # Only a Hub name gives it.
        model = load()
    said = [str(each.message) for each in caught if each.category is UserWarning]
    return model, (traits_of(model), torch.rand(2).tolist(), said)


def both_ways(load, load_patched=None):
    """Proves that the patch changes no tensor, random number or warning."""
    theirs, expected = observed(load)
    tally.take()
    with hr.patch(), hr.record() as reports:
        ours, found = observed(load_patched or load)
    assert found == expected
    reasons = [why for _, why in tally.take()[1]]
    return Outcome(ours, theirs, sum(report.bytes for report in reports), reasons)


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


def lazy_tensors_alive():
    """It collects no garbage first, since a cycle would keep their files open for a while."""
    return sum(type(each) is LazyTensor for each in gc.get_objects())
