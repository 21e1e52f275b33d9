"""Indices of every kind that a stored array takes, and the comparison with NumPy."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices


def indices_of(shape):
    rows = st.lists(st.integers(-shape[0], shape[0] - 1), max_size=12)
    rest = basic_indices(shape[1:], allow_newaxis=True).map(
        lambda index: index if isinstance(index, tuple) else (index,)
    )
    listed = st.tuples(rows, rest).map(lambda pair: (pair[0], *pair[1]))
    return basic_indices(shape, allow_newaxis=True) | listed


def assert_equal(actual, expected):
    """Numbers arrive little-endian."""
    if expected.dtype.kind in "iufc":
        expected = expected.astype(expected.dtype.newbyteorder("<"))
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_reads(stored, array, index, device="cpu", dtype=None):
    expected = np.asarray(array[index])
    actual = stored.read(index, device=device, dtype=dtype).numpy()
    assert_equal(actual, expected.astype(dtype) if dtype else expected)
