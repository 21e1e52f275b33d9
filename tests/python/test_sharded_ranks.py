"""The back end of torch.distributed.checkpoint on several ranks."""

import random
import time

import pytest
import sharded_ranks
import torch
from forked_ranks import CONTEXT, run_on_ranks, running_ranks
from machine import IS_STRESS

import headrace as hr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:torch.distributed is")]


def wait_for(condition, ranks):
    while not condition():
        assert all(rank.is_alive() for rank in ranks)
        time.sleep(0.001)


def test_four_ranks_save_and_load_in_any_layout_and_fail_together(folder):
    run_on_ranks(4, sharded_ranks.check_all, folder)
    for layout in sharded_ranks.LAYOUTS:
        loaded = hr.load(folder / layout, framework="torch")
        torch.testing.assert_close(loaded, sharded_ranks.whole_tensors(), rtol=0, atol=0)


@pytest.mark.real_gpu
def test_two_ranks_save_from_a_gpu_and_load_into_it(folder):
    run_on_ranks(2, sharded_ranks.check_on_one_gpu, folder, uses_gpu=True)


@pytest.mark.real_gpu
def test_the_example_resumes_alike_with_nccl(folder):
    log = folder / "log"
    run_on_ranks(1, sharded_ranks.resume_example, log, "cuda", backend="nccl", uses_gpu=True)
    saved, resumed, _ = log.read_text().splitlines()
    assert resumed.replace("resumed at", "saving") == saved


def test_a_killed_rank_leaves_the_last_checkpoint_or_the_next(folder):
    chance, step = random.Random(0), 0
    for _ in range(200 if IS_STRESS else 5):
        count = chance.choice([2, 3])
        saved = CONTEXT.RawArray("q", [step] * count)
        with running_ranks(
            count, sharded_ranks.save_until_killed, folder, step + 1, saved
        ) as ranks:
            wait_for(lambda saved=saved, step=step: max(saved) > step, ranks)
            time.sleep(chance.uniform(0, 0.1))
            chance.choice(ranks).kill()
            for rank in ranks:  # The others may still commit, unless they are killed too.
                rank.join(chance.choice([0, 1]))
        state = hr.load(folder, framework="torch")
        step = state.pop("step")
        assert step - max(saved) in (0, 1)
        assert [it.unique().tolist() for it in state.values()] == [[step]] * 4
        assert state["t0"].shape == (16 * count, 1024)

    writer = sharded_ranks.Writer(folder)
    sharded_ranks.dcp.save({"step": 0}, storage_writer=writer, no_dist=True)
    assert sharded_ranks.names_in(folder) == [
        "model-00001-of-00001.safetensors",
        "model.safetensors.index.json",
    ]


def test_the_example_is_killed_on_a_mesh_and_resumes_alike_on_three_ranks(folder):
    log, path = folder / "log", str(folder / "run")
    with running_ranks(4, sharded_ranks.run_example, log, path, 10_000, "cpu", 2) as ranks:
        wait_for(lambda: log.exists() and "step 10" in log.read_text(), ranks)
    saves = log.read_text().splitlines()
    log.unlink()
    step = hr.load(path, prefix="run")["step"]

    run_on_ranks(3, sharded_ranks.run_example, log, path, step + 5, "cpu", 1)
    resumed, _ = log.read_text().splitlines()
    assert resumed.replace("resumed at", "saving") in saves
    state = hr.load(path, prefix="run", framework="torch")
    assert state["step"] == state["optimizer"]["state"]["0.weight"]["step"] == step + 5
