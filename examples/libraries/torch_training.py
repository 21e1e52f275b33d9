"""Trains on shuffled rows of a file, and gathers the next batch while the current one is used.

Usage: python torch_training.py FOLDER
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import headrace as hr

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SAMPLES, FEATURES, BATCH = 20_000, 63, 512


def batches(path: Path, order: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields batches of rows, in the given order, from a C-order `.npy` file of float32."""
    (array,) = hr.inspect(path).tensors.values()
    row_bytes = 4 * math.prod(array.shape[1:])
    with hr.File(path) as file:
        header_bytes = file.size - array.nbytes

        def start(rows: torch.Tensor) -> tuple[torch.Tensor, hr.Transfer]:
            batch = torch.empty(len(rows), *array.shape[1:], device=DEVICE)
            return batch, file.gather_async(batch, header_bytes + rows * row_bytes, row_bytes)

        started = map(start, order.split(BATCH))
        following = next(started, None)
        while following:
            (batch, transfer), following = following, next(started, None)
            transfer.wait()
            yield batch


def main(folder: Path) -> None:
    torch.manual_seed(0)
    features, weights = torch.randn(SAMPLES, FEATURES), torch.randn(FEATURES, 1)
    samples = torch.cat([features, features @ weights], dim=1)
    hr.save(samples, folder / "samples.npy")

    model = torch.nn.Linear(FEATURES, 1, bias=False, device=DEVICE)
    for _ in range(2):
        for batch in batches(folder / "samples.npy", torch.randperm(SAMPLES)):
            model.zero_grad()
            torch.nn.functional.mse_loss(model(batch[:, :-1]), batch[:, -1:]).backward()
            model.weight.data -= 0.1 * model.weight.grad

    order = torch.randperm(SAMPLES)
    gathered = torch.cat(list(batches(folder / "samples.npy", order)))
    torch.testing.assert_close(gathered.cpu(), samples[order], rtol=0, atol=0)
    torch.testing.assert_close(model.weight.cpu(), weights.T, rtol=0, atol=1e-3)
    print(f"{DEVICE}: the rows and all {FEATURES} learned weights are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
