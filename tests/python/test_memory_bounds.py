"""The bounds on host memory that docs/limits.md states, with data of several times their size."""

import numpy as np
import usage
import zarr
from machine import MIB

import headrace as hr

OVERHEAD = 32 * MIB
"""For threads, their heaps and the chunks in flight."""


def test_a_compressed_save_takes_at_most_144_mib(folder):
    weight = np.random.default_rng(0).standard_normal(4 * MIB, "float32")
    tensors = {f"t{number}": weight + number for number in range(32)}
    assert (
        usage.cost_of(lambda: hr.save(tensors, folder, compress=True)).bytes < 144 * MIB + OVERHEAD
    )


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
