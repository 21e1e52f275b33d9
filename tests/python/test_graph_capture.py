"""Headrace and the capture of a CUDA graph leave each other alone."""

import numpy as np
import pytest
import torch
from machine import GPU, MIB

import headrace as hr

pytestmark = pytest.mark.real_gpu("torch")

SLOW_KERNEL = """
extern "C" __global__ void late(int* x) {
  for (long long start = clock64(); clock64() - start < 400000000;) {}
  *x = 7;
}
"""


def test_a_graph_is_captured_while_a_read_is_in_flight(folder):
    data = np.random.default_rng(0).integers(0, 256, 256 * MIB, np.uint8)
    data.tofile(folder / "data")
    memory = torch.empty(data.size, dtype=torch.uint8, device=GPU)
    x, graph = torch.zeros(4, device=GPU), torch.cuda.CUDAGraph()
    with hr.File(folder / "data") as file, torch.cuda.stream(torch.cuda.Stream()):
        transfer = file.read_async(memory, stream=torch.cuda.Stream())
        graph.capture_begin()
        x += 1
        assert transfer.wait().bytes == data.size
        graph.capture_end()
    graph.replay()
    assert x.tolist() == [1] * 4
    np.testing.assert_array_equal(memory.cpu(), data)


def test_a_module_that_is_dropped_during_a_capture_finishes_its_kernel():
    x, y = torch.zeros(1, dtype=torch.int32, device=GPU), torch.zeros(1, device=GPU)
    module, graph = hr.Module(SLOW_KERNEL), torch.cuda.CUDAGraph()
    launched_on = torch.cuda.Stream()
    torch.cuda.synchronize()
    module.kernel("late")(x, threads=1, stream=launched_on)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        y += 1
        del module
        graph.capture_end()
    assert launched_on.query()
    graph.replay()
    assert (x.item(), y.item()) == (7, 1)
