"""Trains a small model with FSDP2, saves it in the background, and resumes if it finds a save.

Usage: torchrun --standalone --nproc-per-node 4 train_fsdp2.py FOLDER [--tensor-parallel 2]

Kill it at any moment, and start it again on any number of ranks. It prints a digest of the weights
and the optimizer's state at each save, and the same digest when it resumes from that save.
"""

import argparse
import hashlib
import os
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import headrace as hr
from headrace.torch.checkpoint import Reader, Writer

STEPS_PER_SAVE = 5


class Run:
    """PyTorch calls `state_dict` to save it, and after a load `load_state_dict` too."""

    def __init__(self, device: str, tensor_parallel: int) -> None:
        shape = dist.get_world_size() // tensor_parallel, tensor_parallel
        self.mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 64), torch.nn.GELU(), torch.nn.Linear(64, 10)
        self.model = torch.nn.Sequential(*layers).to(device)
        if tensor_parallel > 1:
            styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.model, self.mesh["tensor"], styles)
        fully_shard(self.model, mesh=self.mesh["data"])
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step = 0

    def train_one_step(self) -> None:
        torch.manual_seed(1000 * self.step + self.mesh["data"].get_local_rank())
        inputs = torch.randn(32, 16, device=self.mesh.device_type)
        torch.nn.functional.mse_loss(self.model(inputs), inputs[:, :10]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"step": self.step, "model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )

    def report(self, event: str) -> None:
        """It gathers each tensor for the digest, which a save never does."""
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            for _, tensor in [("", parameter), *sorted(self.optimizer.state[parameter].items())]:
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                digest.update(repr(whole.tolist()).encode())
        if dist.get_rank() == 0:
            print(f"{event} step {self.step}: {digest.hexdigest()[:16]}", flush=True)


def has_checkpoint(folder: str) -> bool:
    try:
        hr.inspect(folder)
    except FileNotFoundError:
        return False
    return True


def train(folder: str, steps: int, device: str, tensor_parallel: int) -> None:
    run = Run(device, tensor_parallel)
    if has_checkpoint(folder):
        dcp.load({"run": run}, storage_reader=Reader(folder))
        run.report("resumed at")
    group = dist.new_group(backend="gloo")  # A background save must not share training's group.
    saving = None
    while run.step < steps:
        run.train_one_step()
        if run.step % STEPS_PER_SAVE == 0:
            if saving:
                saving.result()
            run.report("saving")
            saving = dcp.async_save(
                {"run": run}, storage_writer=Writer(folder), process_group=group
            )
    if saving:
        saving.result()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    options = parser.parse_args()
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    train(options.folder, options.steps, "cuda" if has_gpus else "cpu", options.tensor_parallel)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
