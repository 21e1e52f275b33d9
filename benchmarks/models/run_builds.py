"""Times saves, cached loads and casts beside another build, to show what a change costs.

Each build has a process and files of its own, and they take turns. Each step's result is checked.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import synthetic

LOADS = {"load": torch.bfloat16, "load as float16": torch.float16}
LOADS_PER_SAVE = 7


def finish(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def time_round(model: synthetic.Model, device: str) -> dict[str, float]:
    """Saves the model and loads it back, and gives the seconds of each step."""
    hr = importlib.import_module("headrace")  # Only now is the build's folder on the path.
    tensors = model.tensors(device)
    finish(device)
    start = time.perf_counter()
    hr.save(tensors, model.folder, max_shard_size=model.size // 3, cache="keep")
    seconds = {"save": time.perf_counter() - start}
    for step, dtype in LOADS.items():
        times = []
        for _ in range(LOADS_PER_SAVE):
            del tensors
            start = time.perf_counter()
            tensors = hr.load(model.folder, device=device, framework="torch", dtype=dtype)
            finish(device)
            times.append(time.perf_counter() - start)
        model.check(tensors, device, dtype)
        seconds[step] = min(times)
    return seconds


def lead_the_path(folder: Path | None) -> None:
    if folder is not None:
        sys.path.insert(0, str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a folder with the other build's package")
    parser.add_argument("--folder", default="/dev/shm", help="where to save")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--scale", type=float, default=1.0, help="1 gives a model of 4 GB")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    if not (arguments.other / "headrace").is_dir():
        parser.error(f"{arguments.other} holds no package called headrace")

    spawn = multiprocessing.get_context("spawn")
    builds = [ProcessPoolExecutor(1, spawn, lead_the_path, (it,)) for it in (None, arguments.other)]
    rounds: list[list[dict[str, float]]] = [[], []]
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        models = [synthetic.transformer(Path(folder, it), 7, 1, arguments.scale) for it in "ab"]
        for number in range(arguments.rounds + 1):  # The first round only warms up.
            for turn in (number % 2, 1 - number % 2):
                seconds = builds[turn].submit(time_round, models[turn], arguments.device).result()
                rounds[turn] += [seconds] if number > 0 else []

    print(f"{models[0].size} bytes, median of {arguments.rounds} rounds")
    print(f"{'':16}{'this, ms':>12}{'other, ms':>12}{'ratio':>8}")
    for step in rounds[0][0]:
        this, other = (statistics.median(it[step] for it in each) for each in rounds)
        print(f"{step:16}{this * 1e3:12.3f}{other * 1e3:12.3f}{this / other:8.3f}")


if __name__ == "__main__":
    main()
