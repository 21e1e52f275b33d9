"""What this machine has, and marks for the tests that need it."""

import ctypes

import pytest

import headrace as hr

HAS_GPU = hr.gpu_count() > 0
DRIVER = ctypes.CDLL("libcuda.so.1") if HAS_GPU else None
IS_FAKE = hasattr(DRIVER, "headrace_fake_control")
HAS_REAL_GPU = HAS_GPU and not IS_FAKE

GPU = "cuda:0"
DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.gpu)]
MIB = 1 << 20
