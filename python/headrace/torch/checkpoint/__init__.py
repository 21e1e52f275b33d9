"""A back end for `torch.distributed.checkpoint`, which still does the planning and resharding.

    dcp.save(state, storage_writer=Writer("run/step-100"))
    dcp.load(state, storage_reader=Reader("run/step-100"))

If a call fails on one rank, PyTorch raises its `CheckpointException` on all. That has each failed
rank's own error in its `failures`.
"""

from headrace.torch.checkpoint._reader import Reader
from headrace.torch.checkpoint._writer import Writer

__all__ = ["Reader", "Writer"]
