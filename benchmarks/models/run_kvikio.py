#!/usr/bin/env python3
"""Reads a warm 4 GB file with the kvikIO drop-in, Headrace's own read and kvikIO if installed."""

import importlib
import importlib.util
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import flags
import trials
from scoreboard import Job, Scoreboard
from synthetic import Model, transformer

ROUNDS = 9


def read(library: str, model: Model, device: str, threads: int = 0) -> trials.Values:
    module = importlib.import_module(library)
    if threads:
        importlib.import_module(f"{library}.defaults").set("num_threads", threads)
    (path,) = model.files
    content = torch.zeros(Path(path).stat().st_size, dtype=torch.uint8, device=device)
    buffer = content.numpy() if device == "cpu" else content
    open_file = module.File if library == "headrace" else module.CuFile
    with trials.timed(content.nbytes, device) as values, open_file(path) as file:
        file.read(buffer)
    model.check(trials.tensors_in(content), device, torch.bfloat16)
    return values


def compare(board: Scoreboard, model: Model, device: str) -> bool:
    """Whether Headrace's figures are all there."""
    own = Job("headrace", "headrace File.read", partial(read, "headrace", model, device))
    ours = Job("headrace", "headrace CuFile.read", partial(read, "headrace.kvikio", model, device))
    originals = [
        Job("kvikio", f"kvikio, num_threads={n}", partial(read, "kvikio", model, device, n))
        for n in ((1, 16) if importlib.util.find_spec("kvikio") else ())
    ]
    board.open_table("setup")
    board.attempt(Job("headrace", "create", partial(trials.save, model, device), 60))
    for job in (own, ours, *originals[:1]):  # Warms the file and each library.
        board.attempt(job)
    board.open_table("warm")
    board.in_turns(dict.fromkeys((own, ours), ROUNDS) | dict.fromkeys(originals, 3))
    board.ratio("CuFile.read / File.read", board.value(ours), board.value(own), ">= 0.98")
    board.ratio(
        "CuFile.read / kvikio", board.value(ours), max(map(board.value, originals), default=0)
    )
    return bool(board.value(own) and board.value(ours))


def main() -> None:
    arguments = flags.shared_flags(__doc__, "4 GB", seconds=90).parse_args()
    board = Scoreboard(arguments.device, arguments.seconds, arguments.json)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, closing(board):
        model = transformer(Path(folder, "model"), 7, 1, arguments.scale)
        if not compare(board, model, arguments.device):
            sys.exit("some of Headrace's own figures are missing")


if __name__ == "__main__":
    main()
