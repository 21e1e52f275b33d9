"""Trains on shuffled batches of two stored arrays, and resumes in the middle of an epoch.

Usage: python torch_training.py FOLDER
"""

import itertools
import sys
from pathlib import Path

import torch

import headrace as hr

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SAMPLES, FEATURES, BATCH = 20_000, 63, 512


def open_loader(folder: Path) -> hr.Batches:
    arrays = {"x": hr.open_array(folder / "x-*.npy"), "y": hr.open_array(folder / "y.npy")}
    return hr.batches(
        arrays, BATCH, shuffle=True, dtype="float32", device=DEVICE, framework="torch"
    )


def train(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> None:
    model.zero_grad()
    torch.nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
    model.weight.data -= 0.1 * model.weight.grad


def main(folder: Path) -> None:
    torch.manual_seed(0)
    features, weights = torch.randn(SAMPLES, FEATURES).double(), torch.randn(FEATURES, 1)
    for number, part in enumerate(features.chunk(12)):
        hr.save(part, folder / f"x-{number}.npy")
    hr.save(features @ weights.double(), folder / "y.npy")

    model = torch.nn.Linear(FEATURES, 1, bias=False, device=DEVICE)
    loader = open_loader(folder)
    for batch in itertools.islice(loader, 10):
        train(model, batch)
    state = loader.state_dict()  # It belongs in the checkpoint, beside the model.

    loader = open_loader(folder)
    loader.load_state_dict(state)
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            train(model, batch)

    torch.testing.assert_close(model.weight.cpu(), weights.T, rtol=0, atol=1e-3)
    print(f"{DEVICE}: all {FEATURES} learned weights are right")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
