#!/usr/bin/env python3
"""How long a checkpoint holds up training, beside PyTorch's own ways, with the bytes checked."""

import shutil
import tempfile
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import flags
from scoreboard import Job, Scoreboard
from synthetic import Model, Tensors, transformer
from trials import Values, timed


def spoil(tensors: Tensors) -> None:
    """What the next step of training would do, and a save must not see."""
    for tensor in tensors.values():
        tensor.zero_()


def link(model: Model, device: str) -> Values:
    source = torch.zeros(min(model.size, 1 << 30), dtype=torch.uint8, device=device)
    target = torch.zeros(len(source), dtype=torch.uint8, pin_memory=device != "cpu")
    with timed(4 * len(source), device) as values:
        for _ in range(4):
            target.copy_(source, non_blocking=True)
    return values


def headrace_pause(model: Model, device: str) -> Values:
    import headrace as hr

    tensors = model.tensors(device)
    with timed(model.size, device) as values:
        saving = hr.save_async(tensors, model.folder)
    spoil(tensors)
    saving.wait()
    model.check(hr.load(model.folder, into=tensors), device, torch.bfloat16)
    shutil.rmtree(model.folder)
    return values


def torch_save_pause(model: Model, device: str) -> Values:
    tensors, path = model.tensors(device), model.folder.with_suffix(".pt")
    with timed(model.size, device) as values:
        torch.save(tensors, path)
    model.check(torch.load(path, map_location=device), device, torch.bfloat16)
    path.unlink()
    return values


_stagers: list[object] = []


def async_save_pause(model: Model, device: str) -> Values:
    """With one stager for all rounds, which keeps its pinned memory as Headrace does."""
    from torch.distributed import checkpoint

    warnings.filterwarnings("ignore", "torch.distributed is")
    if not _stagers:
        _stagers.append(checkpoint.staging.BlockingAsyncStager(cache_staged_state_dict=True))
    tensors, stager = model.tensors(device), _stagers[0] if device != "cpu" else None
    with timed(model.size, device) as values:
        saving = checkpoint.async_save(
            tensors, checkpoint_id=model.folder, async_stager=stager, no_dist=True
        )
    spoil(tensors)
    saving.result()
    checkpoint.load(tensors, checkpoint_id=model.folder, no_dist=True)
    model.check(tensors, device, torch.bfloat16)
    shutil.rmtree(model.folder)
    return values


def main() -> None:
    arguments = flags.shared_flags(__doc__, "9 GB", seconds=240).parse_args()
    board = Scoreboard(arguments.device, arguments.seconds, arguments.json)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, closing(board):
        model = transformer(Path(folder, "checkpoint"), 16, 1, arguments.scale)
        ceiling, ours, plain, theirs = (
            Job(worker, name, partial(trial, model, arguments.device), patience_seconds=90)
            for worker, name, trial in (
                ("headrace", "the link, to the host", link),
                ("headrace", "headrace save_async", headrace_pause),
                ("torch", "torch.save", torch_save_pause),
                ("torch", "torch.distributed.checkpoint.async_save", async_save_pause),
            )
        )
        board.open_table("first")
        board.in_turns({ours: 1, theirs: 1})
        board.open_table("repeated")
        board.in_turns({ceiling: 3, ours: 3, theirs: 2, plain: 1})
        board.ratio(
            "pause / bytes over the link", board.value(ceiling), board.value(ours), "<= 1.3"
        )


if __name__ == "__main__":
    main()
