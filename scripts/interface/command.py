"""The command's flags, from its help, and its JSON fields, from runs on the fake driver."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from interface import ROOT, Fact

BUILD = Path(os.environ.get("HEADRACE_BUILD", ROOT / "build"))
# The keys of these objects are data, not names.
MAPS = {"ceilings", "metadata", "routes"}
# Whether these hold anything depends on the machine.
VARYING = {"first_fix", "fix", "gpus", "notes", "nvidia_fs", "pci", "pci_address"}
KINDS = {bool: "boolean", float: "number", int: "number", str: "text"}


def _output(*arguments: str | Path) -> str:
    libraries = f"{BUILD / 'fake/cuda'}:{BUILD / 'fake/no_cufile'}"
    command = [BUILD / "bin/headrace", *arguments]
    environment = os.environ | {"LD_LIBRARY_PATH": libraries}
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


def _flags() -> Iterator[Fact]:
    for word in re.findall(r"^  ([a-z]+)  ", _output("--help"), re.MULTILINE):
        command = f"headrace {word}"
        yield Fact(command, "", (command,))
        for line in re.findall(r"^  (-\S+(?: \S+)*)", _output(word, "--help"), re.MULTILINE):
            flags = re.findall(r"(?:^|, ?)(--?\w[-\w]*)", line)
            yield from (Fact(f"{command} {flag}", "", (command, flag)) for flag in flags)


def _fields(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each field's path, and again with the kind of its value if that is a plain one."""
    if isinstance(value, dict):
        for key, inner in value.items():
            place = f"{path}.{'*' if path.split('.')[-1] in MAPS else key}".lstrip(".")
            yield place, ""
            if key not in VARYING:
                yield from _fields(place, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _fields(f"{path}[]", inner)
    elif value is not None:
        yield path, KINDS[type(value)]


def _runs(folder: Path) -> Iterator[list[str | Path]]:
    import headrace as hr

    model, matrix = folder / "model", folder / "matrix.npy"
    zeros = memoryview(bytearray(256)).cast("f", (8, 8))
    hr.save({"w": zeros}, model, metadata={"key": "value"})
    hr.save(zeros, matrix)
    yield ["load", model, "--checksum"]
    yield ["load", folder / "missing"]
    yield ["inspect", model]
    yield ["convert", model, folder / "half", "--dtype", "float16"]
    yield ["diff", model, folder / "half"]
    yield ["matmul", matrix, matrix, "-o", folder / "product.npy"]
    yield ["verify", model]
    yield ["selftest"]
    yield ["config"]
    yield ["doctor", folder]
    yield ["bench", folder, "--size", "4MiB", "--seconds", "0.01"]
    yield ["stats", str(os.getpid())]  # The saves above have given it counters.


def facts() -> Iterator[Fact]:
    yield from _flags()
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        for arguments in _runs(Path(folder)):
            command = f"headrace {arguments[0]}"
            for path, kind in _fields("", json.loads(_output(*arguments, "--json"))):
                words = command, *re.findall(r"\w+", path)
                yield Fact(f"{command} --json {path}", kind, words)
