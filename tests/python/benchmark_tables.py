"""Reads and checks the tables of the benchmarks' results."""

import math
import operator

import pytest

SCALE = 0.0001


def model_bytes(layers, embeddings):
    """The size of Llama 3 8B's tensors in bfloat16, each with its first axis scaled."""
    width, heads, hidden, words = (math.ceil(n * SCALE) for n in (4096, 1024, 14336, 128256))
    layer = 2 * width + 4096 * 2 * (width + heads + hidden) + 14336 * width
    return 2 * (layers * layer + embeddings * words * 4096)


def sizes(table):
    """The bytes that each contender moved, for those that did not fail."""
    return {name: row["bytes"] for name, row in table.items() if "speed" in row}


def ratios(table):
    return {name: row["ratio"] for name, row in table.items() if "ratio" in row}


def assert_ratios(table, expected):
    """The table has just these ratios, and each verdict follows from its ratio and its target."""
    assert ratios(table) == pytest.approx(expected)
    for row in table.values():
        if "target" in row:
            sign, bound = row["target"].split()
            holds = {">=": operator.ge, "<=": operator.le}[sign]
            assert row["met"] == holds(row["ratio"], float(bound))


def speedup(table, ours, *rivals):
    """How many times as fast as the fastest rival, from the bytes and the times."""
    own, *others = (table[name]["bytes"] / table[name]["seconds"] for name in (ours, *rivals))
    return own / max(others)


def growth(table, larger, smaller, key):
    """At this scale, memory may not grow at all, and then there is no ratio."""
    above, below = table[larger][key], table[smaller][key]
    return above / below if above and below else None
