"""The tensor in which a queued transfer gives its count of bytes."""

from collections.abc import Callable
from typing import Any

import torch

import headrace as hr


class Count(torch.Tensor):  # type: ignore[misc]
    """A 0-d int64 tensor of the bytes moved, or of minus the errno. Any use waits for the transfer.

    The stream goes on before the host hears how the transfer ended. So a plain tensor, filled by
    another thread, could still be stale when the user has synchronized.
    """

    _transfer: hr.Transfer

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*_settled(args), **_settled(kwargs or {}))


def count_of(transfer: hr.Transfer) -> Count:
    count: Count = torch.zeros((), dtype=torch.int64, device="cpu").as_subclass(Count)
    count._transfer = transfer
    return count


def _settled(value: Any) -> Any:
    """The same, with a plain tensor for each `Count`."""
    if type(value) in (list, tuple):
        return type(value)(map(_settled, value))
    if isinstance(value, dict):
        return {name: _settled(item) for name, item in value.items()}
    if not isinstance(value, Count):
        return value
    try:
        number = value._transfer.wait().bytes
    except hr.Error as error:
        number = -(getattr(error, "errno", None) or 1)
    return torch.tensor(number, dtype=torch.int64, device="cpu")
