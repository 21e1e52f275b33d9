"""The progress bar of a load or a save."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from headrace._errors import UnsupportedError
from headrace._io.transfer import Transfer

_PERIOD = 0.05


def require_tqdm() -> Any:
    """Gives the class of bar that suits the terminal or the notebook."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise UnsupportedError("progress=True needs tqdm. Run: pip install tqdm") from None
    return tqdm


@contextlib.contextmanager
def progress_bar(title: str, is_shown: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a function that takes the bytes that have moved, and their total."""
    if not is_shown:
        yield None
        return
    with require_tqdm()(desc=title, unit="B", unit_scale=True) as bar:

        def show(moved: int, total: int) -> None:
            if moved or total:  # A save that is waiting for another reports neither.
                bar.total = total or None  # An iterator's total is not known until its end.
                bar.update(moved - bar.n)

        yield show


def show_until_done(transfer: Transfer, title: str) -> None:
    """Ctrl-C cancels the transfer, as in its `wait`."""
    try:
        with progress_bar(title) as show:
            is_done = False
            while show and not is_done:
                is_done = transfer._core.wait_for(_PERIOD)
                show(*transfer.progress())
    except BaseException:
        transfer._abandon()
        raise
