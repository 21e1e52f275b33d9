"""What is public in each language, as facts that stay the same when the interface only grows."""

from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Fact(NamedTuple):
    name: str
    detail: str
    # A page shows the fact if its code has all these words.
    words: tuple[str, ...]
    # A reader of that page also gets to use the types in this text, though the page may not say so.
    types: str = ""

    @property
    def line(self) -> str:
        return f"{self.name} | {self.detail}" if self.detail else self.name
