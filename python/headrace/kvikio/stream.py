"""Stream registration. It only tunes speed, and the engine needs none."""

from headrace._arguments import HOST, stream_from
from headrace.kvikio._errors import unsigned


def stream_register(raw_stream: int, flags: int) -> None:
    """Only checks the types of its arguments."""
    stream_from(raw_stream, HOST)
    unsigned(flags, "flags")


def stream_deregister(raw_stream: int) -> None:
    """Only checks the type of its argument."""
    stream_from(raw_stream, HOST)
