"""Filters a long signal with cuFFT, by overlap-save. Without CuPy and a GPU, it uses NumPy.

Usage: python cufft_filter.py FOLDER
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

BLOCK = 1 << 18


def convolve(signal: Path, taps: Any, output: Path) -> None:
    response = xp.fft.rfft(xp.asarray(taps), BLOCK)
    # The FFT wraps around, which spoils this many samples. The previous chunk already gave them.
    spoiled = len(taps) - 1
    with hr.Writer(output) as out:
        for block in hr.chunks(signal, size=4 * BLOCK, overlap=spoiled, framework=FRAMEWORK):
            filtered = xp.fft.irfft(xp.fft.rfft(block, BLOCK) * response, BLOCK)
            out.append(filtered[spoiled : len(block)])


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    signal, taps = random.standard_normal(2_000_000, np.float32), random.random(101, np.float32)
    np.save(folder / "signal.npy", signal)

    convolve(folder / "signal.npy", taps, folder / "filtered.npy")

    expected = np.convolve(signal.astype(np.float64), taps, "valid")
    np.testing.assert_allclose(np.load(folder / "filtered.npy"), expected, rtol=0, atol=2e-4)
    print(f"{FRAMEWORK}: all {len(expected):,} filtered samples are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
