"""Solves a tall least-squares problem with cuSOLVER. Without CuPy and a GPU, it uses NumPy.

Usage: python cusolver_least_squares.py FOLDER
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np

import headrace as hr

FRAMEWORK = "cupy" if importlib.util.find_spec("cupy") and hr.gpu_count() else "numpy"
xp = importlib.import_module(FRAMEWORK)

EQUATIONS, UNKNOWNS = 60_000, 16


def solve(system: Path) -> Any:
    """Each row is an equation, with its right-hand side last."""
    # The R of a QR factorisation summarises all the rows so far.
    triangle = xp.zeros((0, UNKNOWNS + 1))
    for equations in hr.chunks(system, size="1MiB", framework=FRAMEWORK):
        triangle = xp.linalg.qr(xp.concatenate([triangle, equations]), mode="r")
    return xp.linalg.solve(triangle[:-1, :-1], triangle[:-1, -1])


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    matrix = random.standard_normal((EQUATIONS, UNKNOWNS))
    sides = matrix @ np.arange(1, UNKNOWNS + 1) + random.standard_normal(EQUATIONS)
    np.save(folder / "system.npy", np.column_stack([matrix, sides]))

    solution = solve(folder / "system.npy")

    expected = np.linalg.lstsq(matrix, sides, rcond=None)[0]
    np.testing.assert_allclose(solution.tolist(), expected, rtol=1e-10)
    print(f"{FRAMEWORK}: all {UNKNOWNS} unknowns are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
