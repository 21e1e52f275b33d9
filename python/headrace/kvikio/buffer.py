"""Memory registration. It only tunes speed, and the engine needs none."""

from typing import Any

from headrace._memory import buffers


def memory_register(buf: Any) -> None:
    """Only checks that it is given memory."""
    buffers.view_of(buf, "the buffer")


def memory_deregister(buf: Any) -> None:
    """Only checks that it is given memory."""
    buffers.view_of(buf, "the buffer")


def bounce_buffer_free() -> int:
    """Returns 0 bytes freed: the engine keeps its staging buffers, whose size is bounded."""
    return 0
