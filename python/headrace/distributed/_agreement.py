"""Keeps the ranks in step while Python prepares a call, whichever of them fails."""

import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

from headrace import _errors
from headrace._errors import ArgumentError, CancelledError, Error
from headrace.distributed._ranks import Ranks

_Result = TypeVar("_Result")


def agree(
    ranks: Ranks,
    operation: str,
    work: Callable[[], _Result],
    summary: Callable[[_Result], Any] = lambda _: None,
) -> tuple[_Result, list[Any]]:
    """Gives the result of `work`, and every rank's summary of its own, by way of JSON.

    A rank that raised by itself would leave the others waiting for it. So if `work` fails on one,
    all raise. It must not talk to the other ranks.
    """
    try:
        result = work()
        message = json.dumps([operation, None, summary(result)])
    except BaseException as error:
        ranks.all_gather(json.dumps([operation, _describe(error), None]).encode())
        raise
    summaries = []
    for rank, heard in enumerate(ranks.all_gather(message.encode())):
        theirs, failure, said = json.loads(heard)
        if theirs != operation:
            raise ArgumentError(
                f"cannot {operation}: rank {rank} is trying to {theirs}. "
                "Make the same calls on all ranks."
            )
        if failure:
            raise _rebuild(rank, *failure)
        summaries.append(said)
    return result, summaries


def _describe(error: BaseException) -> list[Any]:
    if isinstance(error, Error):
        number = getattr(error, "errno", None)
        return [type(error).__name__, str(error), error.path, error.offset, number]
    return [CancelledError.__name__, f"the call was stopped by {error!r}", None, None, None]


def _rebuild(
    rank: int, kind: str, message: str, path: str | None, offset: int | None, number: int | None
) -> Error:
    error: Error = getattr(_errors, kind, Error)(f"on rank {rank}, {message}")
    error.path, error.offset = path, offset
    if isinstance(error, OSError) and number:
        error.errno, error.strerror = number, os.strerror(number)
    return error
