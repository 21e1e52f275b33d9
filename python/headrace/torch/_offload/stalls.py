"""Finds what limits a pass, from the time for which the device had nothing to do."""

import time
from collections import Counter, deque

_NOTABLE_SHARE = 0.1


class Stalls:
    """It remembers one pass: as many uses as there are streamed layers."""

    def __init__(self, uses_in_pass: int) -> None:
        self._uses: deque[tuple[float, float, str]] = deque(maxlen=uses_in_pass)
        self._last = time.perf_counter()

    def note(self, stalled_seconds: float, cause: str) -> None:
        now = time.perf_counter()
        self._uses.append((now - self._last - stalled_seconds, stalled_seconds, cause))
        self._last = now

    def limit(self) -> str | None:
        """The cause of the longest stalls, or "compute" if they are short. None before any use."""
        if not (uses := list(self._uses)):
            return None
        # The longest stretch without a stall may be the program's pause between two passes.
        working = sum(sorted(seconds for seconds, _, _ in uses)[:-1])
        stalled: Counter[str] = Counter()
        for _, seconds, cause in uses:
            stalled[cause] += round(seconds * 1e9)
        total = stalled.total() / 1e9
        is_notable = total > _NOTABLE_SHARE * (working + total)
        return stalled.most_common(1)[0][0] if is_notable else "compute"
