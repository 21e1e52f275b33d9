"""Trains a small model with checkpoints in the background, and resumes if it finds one.

Usage: python resume_training.py FOLDER. Kill it at any moment and start it again: it ends with the
same weights, bit for bit, as a run that was never stopped.
"""

import hashlib
import random
import sys
from typing import Any

import torch

import headrace as hr

STEPS, STEPS_PER_SAVE = 400, 20


class Run:
    def __init__(self) -> None:
        random.seed(0)
        torch.manual_seed(0)
        self.device = "cuda:0" if torch.cuda.is_available() else "cpu"
        self.generator = torch.default_generator
        if self.device != "cpu":
            torch.cuda.init()
            self.generator = torch.cuda.default_generators[0]
        layers = torch.nn.Linear(16, 64), torch.nn.Dropout(0.1), torch.nn.Linear(64, 1)
        self.model = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, STEPS)
        self.step = 0

    def train_one_step(self) -> None:
        inputs = torch.randn(random.randint(8, 32), 16, device=self.device)
        loss = torch.nn.functional.mse_loss(self.model(inputs), inputs.sum(1, keepdim=True))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.step += 1

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "schedule": self.schedule.state_dict(),
            "random": (random.getstate(), self.generator.get_state()),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.schedule.load_state_dict(state["schedule"])
        random.setstate(state["random"][0])
        self.generator.set_state(state["random"][1])


def main(folder: str) -> None:
    run = Run()
    try:
        # The weights go to their GPU, and the generator's state stays on the host.
        run.restore(hr.load(folder, device="saved", framework="torch"))
        print(f"resumed at step {run.step}")
    except FileNotFoundError:
        print("started afresh")
    while run.step < STEPS:
        run.train_one_step()
        if run.step % STEPS_PER_SAVE == 0:
            hr.save_async(run.state(), folder)  # Training goes on while this is written.
    weights = torch.nn.utils.parameters_to_vector(run.model.parameters())
    print("weights", hashlib.sha256(repr(weights.tolist()).encode()).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
