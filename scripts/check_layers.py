#!/usr/bin/env python3
"""Fail if an include points up the layers, or a public header includes what is not public."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up.
LAYERS = (
    "base",
    "codec",
    "platform",
    "cuda",
    "storage",
    "transfer",
    "tensors",
    "arrays",
    "compute",
    "cluster",
    "c",
)
# The layer that implements each public header. Any other is the transfer layer's.
PUBLIC = (
    dict.fromkeys(("error", "export"), "base")
    | dict.fromkeys(("buffer", "device", "memory", "stream"), "cuda")
    | {"credentials": "storage"}
    | dict.fromkeys(("dtype", "model", "save", "tensor"), "tensors")
    | dict.fromkeys(("array", "batches", "chunks", "writer"), "arrays")
    | dict.fromkeys(("argument", "headrace", "kernel", "matmul", "module", "timeit"), "compute")
    | dict.fromkeys(("mpi", "ranks"), "cluster")
)
INCLUDE = re.compile(r'^#include [<"]([^>"]+)[>"]', re.MULTILINE)


def layer_of(header: Path) -> str | None:
    if header.parts[0] == "headrace":
        return PUBLIC.get(header.stem, "transfer")
    return header.parts[0] if header.parts[0] in LAYERS else None


def faults_in(path: Path, name: Path) -> Iterator[str]:
    layer = layer_of(name)
    if layer is None:
        yield f"{path} is in no known layer"
        return
    for header in map(Path, INCLUDE.findall(path.read_text())):
        used = layer_of(header)
        is_standard = len(header.parts) == 1 and not header.suffix
        if name.parts[0] == "headrace" and header.parts[0] != "headrace" and not is_standard:
            yield f"{path} is public, but includes {header}"
        elif ".." in header.parts or (used and LAYERS.index(used) > LAYERS.index(layer)):
            yield f"{path} includes {header}, which is not in or below its layer"


def main() -> None:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parent.parent
    faults = [
        fault
        for tree in (root / "src", root / "include")
        for path in sorted(tree.rglob("*"))
        if path.suffix in {".cpp", ".hpp", ".cu", ".cuh"}
        for fault in faults_in(path, path.relative_to(tree))
    ]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
