"""Writes each fuzzer's first inputs into its folder under the one given."""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

import headrace as hr

root = Path(sys.argv[1])
for name in ("npy", "safetensors", "shard_index", "zip"):
    (root / name).mkdir(parents=True, exist_ok=True)

arrays = {"a": np.ones((2, 3), "f4"), "é": np.ones((0, 2), "i8"), "c": np.array(True)}
safetensors.numpy.save_file(arrays, root / "safetensors/theirs", {"k": "v"})
hr.save(arrays, root / "safetensors/ours.safetensors")
np.savez_compressed(root / "zip/theirs.npz", **arrays)
hr.save(arrays, root / "zip/ours.npz")
np.save(root / "npy/plain.npy", np.ones((2, 3), ">c8", order="F"))
np.save(root / "npy/records.npy", np.zeros(2, [("a", "U2", (2,)), ("b", [("c", "M8[s]")])]))
index = {"metadata": {"total_size": 1}, "weight_map": {"a": "one", "b": "sub/./two.."}}
(root / "shard_index/index").write_text(json.dumps(index))
