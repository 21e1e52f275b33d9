"""Multiplies a CSR matrix by a vector with cuSPARSE. Without CuPy and a GPU, it uses SciPy.

Usage: python cusparse_product.py FOLDER
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import headrace as hr

FRAMEWORK = "cupy" if importlib.util.find_spec("cupy") and hr.gpu_count() else "numpy"
xp = importlib.import_module(FRAMEWORK)
sparse = importlib.import_module("cupyx.scipy.sparse" if FRAMEWORK == "cupy" else "scipy.sparse")

SIDE, ENTRIES = 50_000, 1_000_000


def multiply(matrix: Path, vector: Any) -> Any:
    """Only the vectors and the row offsets need to fit in memory."""
    starts = hr.load(matrix, names=["indptr"], framework=FRAMEWORK)["indptr"]
    shape = len(starts) - 1, len(vector)
    # Values and column indices both take four bytes, so their chunks line up.
    values = hr.chunks(matrix, name="data", size="1MiB", framework=FRAMEWORK, with_rows=True)
    columns = hr.chunks(matrix, name="indices", size="1MiB", framework=FRAMEWORK)
    product = xp.zeros(shape[0], vector.dtype)
    for (entries, data), indices in zip(values, columns, strict=True):
        own_starts = starts.clip(entries.start, entries.stop) - entries.start
        product += sparse.csr_matrix((data, indices, own_starts), shape=shape) @ vector
    return product


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    rows, columns = random.integers(SIDE, size=(2, ENTRIES), dtype=np.int32)
    entries = random.random(ENTRIES, np.float32), (rows, columns)
    matrix = scipy.sparse.csr_matrix(entries, shape=(SIDE, SIDE))
    scipy.sparse.save_npz(folder / "matrix.npz", matrix, compressed=False)
    vector = random.random(SIDE, np.float32)

    product = multiply(folder / "matrix.npz", xp.asarray(vector))

    np.testing.assert_allclose(product.tolist(), matrix @ vector.astype(np.float64), rtol=1e-5)
    print(f"{FRAMEWORK}: all {SIDE:,} numbers of the product are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
