"""The bounds on host memory that docs/limits.md states, with data of several times their size."""

import numpy as np
import pytest
import usage
import zarr
from machine import GPU, MIB

import headrace as hr

OVERHEAD = 32 * MIB
"""For threads, their heaps and the chunks in flight."""


def noise():
    """It does not compress, so it fills every buffer of a save."""
    first = np.random.default_rng(0).integers(0, 256, 16 * MIB, "uint8")
    return {f"t{number}": first + number for number in range(48)}


def test_a_compressed_save_of_host_tensors_takes_at_most_208_mib(folder):
    tensors = noise()
    cost = usage.cost_of(lambda: hr.save(tensors, folder, compress=True))
    assert cost.bytes < 208 * MIB + OVERHEAD


@pytest.mark.real_gpu  # The fake's GPU memory is host memory.
def test_a_compressed_save_of_gpu_tensors_takes_at_most_144_mib(folder):
    tensors = {name: hr.to_device(array, GPU) for name, array in noise().items()}
    small = {"t": hr.to_device(np.ones(MIB, "uint8"), GPU)}
    hr.save(small, folder / "small", compress=True)  # The driver compiles the kernels.
    cost = usage.cost_of(lambda: hr.save(tensors, folder / "large", compress=True))
    assert cost.bytes < 144 * MIB + OVERHEAD


def test_a_stream_keeps_at_most_512_mib_of_decoded_chunks(folder):
    rows, width = 1536, MIB // 4
    array = zarr.create_array(folder, shape=(rows, width), chunks=(8, width), dtype="int32")
    for first in range(0, rows, 8):
        array[first : first + 8] = first + 1

    def stream():
        chunks = hr.chunks(hr.open_array(folder), size=3 * MIB)
        firsts = [first for chunk in chunks for first in chunk.numpy()[:, 0].tolist()]
        assert firsts == [row // 8 * 8 + 1 for row in range(rows)]

    assert usage.cost_of(stream).bytes < 512 * MIB + OVERHEAD
