"""The line that `headrace run` ends with on a terminal, for all of a program's processes.

The command leaves a nameless file open in the first process. Each process appends its tally's
entries as they happen, since a child may end without running exit handlers. The first process
reads them when it exits.
"""

from __future__ import annotations

import atexit
import os
import sys

from headrace._patch import tally

_MOST_REASONS = 3


def report_to_terminal() -> None:
    """Does nothing unless `headrace run` has found a terminal."""
    if variable := os.environ.get("HEADRACE_RUN_TALLY"):
        shared = _SharedTally(*map(int, variable.split()))
        tally.listeners.append(shared.add)
        atexit.register(shared.print_closing_line)


class _SharedTally:
    def __init__(self, process: int, descriptor: int, device: int, inode: int) -> None:
        self._first_process = process
        self._path = f"/proc/{process}/fd/{descriptor}"
        self._identity = (device, inode)

    def add(self, what: str, nbytes: int, seconds: float, why: str) -> None:
        fields = (os.getpid(), what, nbytes, seconds, " ".join(why.split()))
        try:
            with open(self._path, "ab", buffering=0, opener=self._open) as file:
                file.write("\t".join(map(str, fields)).encode(errors="replace") + b"\n")
        except OSError:
            return  # The first process has ended, so nobody would read it.

    def print_closing_line(self) -> None:
        if os.getpid() != self._first_process:
            return
        try:
            with open(self._path, "rb", opener=self._open) as file:
                entries = [line.split("\t") for line in file.read().decode().split("\n")[:-1]]
            if os.isatty(2):
                # Whatever the program has printed comes first.
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
                os.write(2, f"headrace: {_summary(entries)}\n".encode())
        except (OSError, ValueError):
            return  # The program has closed the file or its streams.

    def _open(self, path: str, flags: int) -> int:
        """The descriptor's number may by now belong to one of the program's own files."""
        found = os.open(path, os.O_PATH)
        try:
            status = os.fstat(found)
            if (status.st_dev, status.st_ino) != self._identity:
                raise FileNotFoundError(path)
            return os.open(f"/proc/self/fd/{found}", flags)
        finally:
            os.close(found)


def _summary(entries: list[list[str]]) -> str:
    totals: dict[str, tuple[int, float]] = {}
    for _, what, nbytes, seconds, why in entries:
        if not why:
            bytes_before, seconds_before = totals.get(what, (0, 0.0))
            totals[what] = (bytes_before + int(nbytes), seconds_before + float(seconds))
    gains = [f"{what} ({_size(size)} in {time:.2f} s)" for what, (size, time) in totals.items()]
    text = f"sped up {', '.join(gains) or 'nothing'}"
    if (processes := len({process for process, *_, why in entries if not why})) > 1:
        text += f", summed over {processes} processes"

    reasons = list(dict.fromkeys(f"{what} ({why})" for _, what, _, _, why in entries if why))
    if len(reasons) > _MOST_REASONS + 1:
        reasons[_MOST_REASONS:] = [f"and {len(reasons) - _MOST_REASONS} more"]
    if reasons:
        return f"{text}; not sped up: {', '.join(reasons)}"
    return text if gains else f"{text}, since the program made no load that Headrace serves"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"
