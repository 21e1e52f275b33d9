"""One of the ranks that test_patch_transformers.py starts. It loads the models of a folder."""

import sys
from functools import partial
from pathlib import Path

import torch
import transformers as tf
from patched import both_ways, size_of
from transformers.distributed import DistributedConfig

from headrace._patch import read_queue

read_queue.MAPPED_PLACES = {"disk"}  # The host then takes a GPU's path.
torch.distributed.init_process_group("gloo")


def load(name):
    sharding = DistributedConfig(tp_size=2)
    return tf.AutoModelForCausalLM.from_pretrained(
        Path(sys.argv[1], name), distributed_config=sharding
    )


for plain, ours in [(it, it) for it in ("wide", "experts", "fused")] + [("wide", "compressed")]:
    outcome = both_ways(partial(load, plain), partial(load, ours))
    own = sum(getattr(it, "_local_tensor", it).nbytes for it in outcome.theirs.parameters())
    assert outcome.bytes == own < size_of(outcome.theirs), (ours, outcome[2:], own)
    print(f"equal, from {own} of {size_of(outcome.theirs)} bytes")
torch.distributed.destroy_process_group()
