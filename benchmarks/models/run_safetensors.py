#!/usr/bin/env python3
"""Runs the same calls through safetensors and through its drop-in, with the bytes checked."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import flags
from scoreboard import Job, Scoreboard
from synthetic import Model, transformer
from trials import Values, timed

ORIGINAL, DROP_IN = "safetensors", "headrace.safetensors"


def create(model: Model, device: str) -> Values:
    """The original writes the file that both load, which leaves it in the page cache."""
    from safetensors.torch import save_file

    save_file(model.tensors(device), model.folder / "model.safetensors")
    with Path(model.files[0]).open("rb") as file:
        os.fdatasync(file.fileno())  # Or writing it back would disturb the first rounds.
    return {}


def load_file(library: str, model: Model, device: str) -> Values:
    module = importlib.import_module(f"{library}.torch")
    with timed(model.size, device) as values:
        tensors = module.load_file(model.files[0], device=device)
    model.check(tensors, device, torch.bfloat16)
    return values


def get_tensor(library: str, model: Model, device: str) -> Values:
    safe_open = importlib.import_module(library).safe_open
    with timed(model.size, device) as values, safe_open(model.files[0], "pt", device) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    model.check(tensors, device, torch.bfloat16)
    return values


def save_file(library: str, model: Model, device: str) -> Values:
    """To a new path. Neither waits for the disk."""
    from safetensors.torch import load_file

    module = importlib.import_module(f"{library}.torch")
    tensors, path = model.tensors(device), model.folder / "saved"
    with timed(model.size, device) as values:
        module.save_file(tensors, path)
    model.check(load_file(path, device=device), device, torch.bfloat16)
    path.unlink()
    return values


def read_on_cpu(library: str, model: Model, device: str) -> Values:
    module = importlib.import_module(f"{library}.torch")
    with timed(model.size, "cpu") as values:
        tensors = module.load_file(model.files[0])
        for tensor in tensors.values():
            tensor.view(torch.int16).max()
    model.check({name: t.to(device) for name, t in tensors.items()}, device, torch.bfloat16)
    return values


TARGETS: dict[Callable[[str, Model, str], Values], str] = {
    load_file: ">= 8",
    get_tensor: ">= 6",
    save_file: ">= 8",
    read_on_cpu: ">= 1",
}


def compare(board: Scoreboard, model: Model, device: str, rounds: int) -> None:
    board.open_table("setup")
    board.attempt(Job(ORIGINAL, "create", partial(create, model, device), patience_seconds=60))
    for library in (DROP_IN, ORIGINAL):
        board.attempt(Job(library, f"{library}, first", partial(load_file, library, model, device)))
    for work, target in TARGETS.items():
        board.open_table(work.__name__)
        ours, theirs = (
            Job(library, library, partial(work, library, model, device), patience_seconds=60)
            for library in (DROP_IN, ORIGINAL)
        )
        board.in_turns({ours: rounds, theirs: rounds})
        board.ratio("drop-in / original", board.value(ours), board.value(theirs), target)


def main() -> None:
    parser = flags.shared_flags(__doc__, "9 GB", seconds=120)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        closing(Scoreboard(arguments.device, arguments.seconds, arguments.json)) as board,
    ):
        model = transformer(Path(folder), 7, 1, arguments.scale)
        compare(board, model, arguments.device, arguments.rounds)
    if any("failed" in entry for table in board.results.values() for entry in table.values()):
        sys.exit("some figures are missing")


if __name__ == "__main__":
    main()
