"""The speed targets of compare.py, as ratios between the rows of one workload."""

import re
from collections.abc import Mapping
from typing import NamedTuple

Values = Mapping[str, float]


class Target(NamedTuple):
    """Each side is the fastest row that its pattern matches. A ceiling has several: the lowest."""

    name: str
    ours: str
    beside: tuple[str, ...]
    bound: str
    key: str = "speed"


KVIKIO = ("kvikIO .*",)
TARGETS = {
    "warm-read": (
        Target("read / ceiling", "Headrace", ("link", "page cache"), ">= 0.98"),
        Target("read / kvikIO", "Headrace", KVIKIO, ">= 1.1"),
        Target("CPU time / kvikIO's", "Headrace", KVIKIO, "<= 0.5", "cpu_per_byte"),
        Target(
            "CPU time, pinned / staged",
            "Headrace, route pinned",
            ("Headrace",),
            "<= 0.333",
            "cpu_per_byte",
        ),
    ),
    "few-cpus": (Target("4 CPUs / kvikIO", "4 CPUs, auto", ("4 CPUs, kvikIO .*",), ">= 1.5"),),
    "warm-rows": (
        Target("4 KiB / whole file", "Headrace, 4 KiB", ("Headrace, whole file",), ">= 0.9"),
        Target("4 KiB / kvikIO", "Headrace, 4 KiB", KVIKIO, ">= 100"),
        Target("512 B / pread", "Headrace, 512 B", ("pread, 512 B",), ">= 4"),
    ),
    "small-reads": (Target("read / pread plus one copy", "Headrace", ("pread .*",), ">= 1"),),
    "cached-write": (Target("write / kvikIO", "Headrace", KVIKIO, ">= 2.5"),),
    "durable-write": (Target("write / disk", "Headrace", ("disk",), ">= 0.9"),),
    "cold-rows": (Target("rows / fio", "Headrace", ("fio .*",), ">= 0.9"),),
}


class Verdict(NamedTuple):
    ratio: float
    target: str
    met: bool


def _fastest(rows: Mapping[str, Values], pattern: str) -> Values | None:
    matches = (values for name, values in rows.items() if re.fullmatch(pattern, name))
    return max(matches, key=lambda values: values["speed"], default=None)


def verdicts(workload: str, rows: Mapping[str, Values]) -> dict[str, Verdict]:
    """Leaves out the targets for which a row is missing."""
    found = {}
    for name, ours, beside, bound, key in TARGETS.get(workload, ()):
        sides = [_fastest(rows, pattern) for pattern in (ours, *beside)]
        if None in sides:
            continue
        above, *below = (side[key] for side in sides if side)
        ratio, limit = above / min(below), float(bound[2:])
        found[name] = Verdict(ratio, bound, ratio >= limit if bound[0] == ">" else ratio <= limit)
    return found
