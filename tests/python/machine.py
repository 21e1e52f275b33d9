"""What this machine has, and marks for the tests that need it."""

import ctypes
import os

import pytest

import headrace as hr

HAS_GPU = hr.gpu_count() > 0
DRIVER = ctypes.CDLL("libcuda.so.1") if HAS_GPU else None
IS_FAKE = hasattr(DRIVER, "headrace_fake_control")
HAS_REAL_GPU = HAS_GPU and not IS_FAKE

IS_STRESS = os.environ.get("HEADRACE_STRESS") == "1"

GPU = "cuda:0"
DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)]
MIB = 1 << 20


def fake_control(index, *signature):
    """A member of `Control` in tests/fake/control.hpp."""
    members = (ctypes.c_void_p * 7).in_dll(DRIVER, "headrace_fake_control")
    return ctypes.CFUNCTYPE(*signature)(members[index])


def require_hub(model):
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("HF_HUB_OFFLINE is set")
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json"), timeout=60)
    except Exception as error:  # Its type depends on the hub's choice of HTTP library.
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
