"""Runs on_vllm_ranks.py on two ranks. They are forked, since importing vLLM is slow.

Usage: vllm_ranks.py FOLDER [PYTEST_OPTION...]
"""

import multiprocessing
import multiprocessing.connection
import os
import sys
from pathlib import Path

import pytest


def run_rank(rank):
    os.environ |= {"RANK": str(rank), "RANKS_FOLDER": sys.argv[1]}
    tests = Path(__file__).with_name("on_vllm_ranks.py")
    options = ["-q", "-x", "-p", "no:cacheprovider", "--noconftest", *sys.argv[2:]]
    sys.exit(pytest.main([str(tests), *options]))


def main():
    import torch

    # On a CPU with AMX, vLLM would pack weights with a kernel that its GPU wheel lacks.
    torch.cpu._is_amx_tile_supported = lambda: False
    import vllm.engine.arg_utils
    import vllm.model_executor.model_loader
    import vllm.model_executor.models.qwen3_moe  # noqa: F401

    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run_rank, args=[rank], daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
        if any(rank.exitcode for rank in ranks):  # The other would wait for it.
            break
        multiprocessing.connection.wait(running)
    return any(rank.exitcode != 0 for rank in ranks)


if __name__ == "__main__":
    sys.exit(main())
