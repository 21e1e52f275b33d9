"""What a transfer did."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Report:
    bytes: int
    seconds: float
    """From the call until the last byte was in place, waits for the stream included."""
    target: str
    """Where the memory is: "host" or "cuda:N"."""
    routes: dict[str, int]
    """Bytes by route. They add up to `bytes`."""
    notes: list[str]
    """Why a faster way was passed over, or a check left out."""
    cached_bytes: int
    """The bytes of a read that were found in the page cache."""
    verified_bytes: int
    """The bytes of a model that agreed with their stored checksums."""
    crc32c: int | None
    """With `checksum=True`: that of the memory."""
