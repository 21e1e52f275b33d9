"""Starts ranks on loopback. They are forked from one server, which imports PyTorch once."""

import contextlib
import multiprocessing
import os
import tempfile
from datetime import timedelta

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.fsdp", "headrace.torch.checkpoint"]
)


def _run_rank(backend, store, count, rank, work, arguments):
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(backend, store, timedelta(seconds=60), count, rank)
    work(*arguments)
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort an orderly exit.


@contextlib.contextmanager
def running_ranks(count, work, *arguments, backend="gloo", uses_gpu=False):
    """Gives their processes. The end of the block kills them."""
    # The server's imports may have started CUDA, which a forked process then cannot use.
    context = multiprocessing.get_context("spawn") if uses_gpu else CONTEXT
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{folder}/store"
        ranks = [
            context.Process(target=_run_rank, args=(backend, store, count, rank, work, arguments))
            for rank in range(count)
        ]
        for rank in ranks:
            rank.start()
        try:
            yield ranks
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def run_on_ranks(count, work, *arguments, **options):
    with running_ranks(count, work, *arguments, **options) as ranks:
        for rank in ranks:
            rank.join()
        assert [rank.exitcode for rank in ranks] == [0] * count
