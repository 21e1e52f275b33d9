#!/usr/bin/env python3
"""Times the whole `from_pretrained` of an 8 GB Llama, warm, by Headrace and by transformers.

Each way of transformers is timed, and the fastest counts. Its `device_map` needs accelerate, and
without that there is no ratio for a GPU.
"""

import math
import os
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors import safe_open

import flags
from scoreboard import Job, Scoreboard
from trials import Values, timed

HEADRACE = "headrace"
MAPPED = "transformers, device_map"
SERIAL = "transformers, device_map, one thread"
MOVED = "transformers, then .to(device)"


def create(folder: Path, device: str, scale: float) -> Values:
    """Llama 3 8B with 14 of its 32 layers, as transformers saves it."""
    import transformers  # Here, since the parent of the workers must never start CUDA.

    transformers.logging.disable_progress_bar()
    groups = math.ceil(8 * math.sqrt(scale))
    config = transformers.LlamaConfig(
        vocab_size=math.ceil(128256 * scale * 8 / groups),
        hidden_size=512 * groups,
        intermediate_size=math.ceil(14336 * scale * 8 / groups),
        num_hidden_layers=math.ceil(14 * math.sqrt(scale)),
        num_attention_heads=4 * groups,
        num_key_value_heads=groups,
    )
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    for file in folder.iterdir():  # Or the write-back would run beside the trials.
        with file.open("rb") as written:
            os.fsync(written.fileno())
    return {}


def load(way: str, folder: Path, device: str) -> Values:
    from transformers import AutoModelForCausalLM

    from headrace.transformers import from_pretrained

    files = list(folder.glob("*.safetensors"))
    with (
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD=str(int(way == SERIAL))),
        timed(sum(file.stat().st_size for file in files), device) as values,
    ):
        if way == HEADRACE:
            model = from_pretrained(AutoModelForCausalLM, folder, device=device)
        elif way == MOVED:
            model = AutoModelForCausalLM.from_pretrained(folder).to(device)
        else:
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    for file in files:
        with safe_open(file, "pt", device) as stored:
            for name in stored.offset_keys():
                if not torch.equal(model.get_parameter(name), stored.get_tensor(name)):
                    raise ValueError(f"wrong values in {name}")
    return values


def main() -> None:
    arguments = flags.shared_flags(__doc__, "9 GB", seconds=240).parse_args()
    device = arguments.device
    board = Scoreboard(device, arguments.seconds, arguments.json)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name, closing(board):
        creation = partial(create, Path(name), device, arguments.scale)
        jobs = {
            way: Job("loader", way, partial(load, way, Path(name), device), patience_seconds=60)
            for way in (HEADRACE, MAPPED, SERIAL, MOVED)
        }
        board.open_table("setup")
        board.attempt(Job("loader", "create the model", creation, patience_seconds=120))
        for job in jobs.values():  # Pays for the imports, and warms the page cache.
            board.attempt(job)
        board.open_table("from_pretrained")
        board.in_turns(dict.fromkeys(jobs.values(), 3))
        speeds = {way: board.value(job) for way, job in jobs.items()}
        ours = speeds.pop(HEADRACE)
        best = max(speeds.values()) if speeds[MAPPED] or device == "cpu" else 0
        board.ratio("headrace / transformers at its best", ours, best, ">= 3")
    if not ours:
        sys.exit("Headrace's own figure is missing")


if __name__ == "__main__":
    main()
