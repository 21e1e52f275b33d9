"""Loads and saves one model on all the ranks of a `torch.distributed` group.

Every rank makes the same calls in the same order. If a call fails on one rank it raises on all, and
they can go on to the next. If ranks make different calls, all are refused.

If a rank dies, the transport decides: torchrun ends the job, gloo raises when the connection
closes, and NCCL raises at the group's timeout. A save then leaves the previous model whole, unless
it had committed.

For `DTensor`s, as under FSDP2 or tensor parallelism, use `headrace.torch.checkpoint`.
"""

from headrace.distributed._load import load
from headrace.distributed._save import save

__all__ = ["load", "save"]
