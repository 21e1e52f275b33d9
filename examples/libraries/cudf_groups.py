"""Sums a stored table by group with cuDF. Without cuDF and a GPU, it uses pandas.

Usage: python cudf_groups.py FOLDER
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np

import headrace as hr

ON_GPU = importlib.util.find_spec("cudf") is not None and hr.gpu_count() > 0
FRAMEWORK = "cupy" if ON_GPU else "numpy"
frames = importlib.import_module("cudf" if ON_GPU else "pandas")

ROWS, SHOPS = 1_000_000, 100


def sales_by_shop(table: Path) -> list[int]:
    # Each column is stored as its own tensor, so a chunk has the layout of a frame's column.
    shops = hr.chunks(table, name="shop", size="1MiB", framework=FRAMEWORK)
    sales = hr.chunks(table, name="sale", size="1MiB", framework=FRAMEWORK)
    sums = [
        frames.DataFrame({"shop": shop, "sale": sale}).groupby("shop", as_index=False).sum()
        for shop, sale in zip(shops, sales, strict=True)
    ]
    totals = frames.concat(sums).groupby("shop").sum().sort_index()
    return list(totals["sale"].to_numpy())


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    shop, sale = random.integers(SHOPS, size=ROWS), random.integers(1000, size=ROWS)
    hr.save({"shop": shop, "sale": sale}, folder / "table.safetensors")

    totals = sales_by_shop(folder / "table.safetensors")

    np.testing.assert_array_equal(totals, np.bincount(shop, sale))
    print(f"{frames.__name__}: all {SHOPS} sums are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
