"""Writes the files beside it, which are seeds for the fuzzers. It needs PyTorch."""

from argparse import Namespace
from collections import Counter, defaultdict, deque
from pathlib import Path, PureWindowsPath

import numpy as np
import torch

grid = torch.arange(24.0).reshape(2, 3, 4)
shared = [1, 2.5, None]
CONTENTS = {
    "tensors": {
        "state": torch.nn.Linear(2, 2).state_dict(keep_vars=True),
        "views": (grid, grid, grid.permute(2, 0, 1), grid[1, ::2], grid[0, 0].expand(3, 4)),
        ("new", 1): torch.zeros(2, dtype=torch.uint16),
    },
    "values": {
        "tensor": torch.ones(1),
        "plain": [shared, shared, -(2**70), 1j, b"\xff", bytearray(b"a"), "é\udc80", {1}],
        "known": Namespace(a=Path("/a"), b=PureWindowsPath("c:/b"), c=Counter("aa")),
        "torch": (torch.int8, torch.device("cuda:1"), torch.Size([2]), frozenset()),
        "numpy": {np.int8(-1): np.eye(2, dtype="f2").T, np.str_("é"): np.float64(1)},
        "collections": defaultdict(list, a=deque([1], 2)),
        "foreign": [torch.nn.ReLU(), range(3), torch.ones(1).to_sparse()],
    },
}

for name, content in CONTENTS.items():
    for protocol, is_zip in (2, True), (4, True), (1 if name == "tensors" else 2, False):
        path = Path(__file__).with_name(f"{name}-{protocol if is_zip else 'legacy'}.pt")
        # With its source code, a module's class would make a legacy file needlessly large.
        kept = {key: it for key, it in content.items() if is_zip or key != "foreign"}
        torch.save(kept, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
