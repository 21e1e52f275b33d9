"""Runs the drop-in `from_pretrained` beside transformers' own."""

import pytest
import torch
from machine import GPU
from tiny_models import (
    assert_same,
)

from headrace.transformers import from_pretrained


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def device(request):
    return request.param


def load_both_ways(model_class, name, device, **options):
    """Gives Headrace's model, once it has proved the same. New heads are drawn from one seed."""
    torch.manual_seed(1)
    theirs = model_class.from_pretrained(str(name), **options).to(device)
    torch.manual_seed(1)
    ours = from_pretrained(model_class, name, device=device, **options)
    assert_same(ours, theirs)
    return ours
