"""Turns the results of the benchmarks into a table of every row, and a chart of the main ones."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Entry = Mapping[str, Any]
Tables = dict[str, dict[str, Entry]]
Results = Mapping[str, Tables]

UNFINISHED = "unfinished"
LINK = "The link"

# A bar is the fastest row that its pattern matches. Headrace's match only its default settings.
LOADERS = {
    "Headrace": "headrace",
    "InstantTensor": "instanttensor (?!.*iterating).*",
    "fastsafetensors": "fastsafetensors (?!.*iterating).*",
    "Run:ai": "runai_model_streamer (?!.*iterating).*",
    "safetensors": "safetensors (?!.*iterating).*",
}
PANELS = {
    "A cached file": (
        "bytes",
        "warm-read",
        {LINK: "link", "Headrace": "Headrace", "kvikIO": "kvikIO .*"},
    ),
    "Random 4 KiB rows, cached": (
        "bytes",
        "warm-rows",
        {"Headrace": "Headrace, 4 KiB", "pread": "pread, 4 KiB", "kvikIO": "kvikIO .*"},
    ),
    "A cached file, on 4 CPUs": (
        "bytes",
        "few-cpus",
        {"Headrace": "4 CPUs, auto", "kvikIO": "4 CPUs, kvikIO .*"},
    ),
    "One 4 KiB read at a time": (
        "bytes",
        "small-reads",
        {"Headrace": "Headrace", "pread plus one copy": "pread .*"},
    ),
    "A cached write": ("bytes", "cached-write", {"Headrace": "Headrace", "kvikIO": "kvikIO .*"}),
    "A cached model": ("models", "warm", LOADERS),
    "Many small tensors": ("models", "small", LOADERS),
    "A cold model": ("models", "cold-peers", LOADERS),
    "An object in S3": (
        "remote",
        "object",
        {"Headrace": "headrace", "boto3": "boto3 .*", "Run:ai": "runai .*"},
    ),
}


def _row(*cells: str) -> str:
    plain = (re.sub(r"([\\`*\[\]<|])", r"\\\1", " ".join(cell.split())) for cell in cells)
    return f"| {' | '.join(plain)} |"


def _figure(entry: Entry) -> str:
    if "failed" in entry:
        return f"Failed: {entry['failed'][:200]}"
    if "ratio" in entry:
        text = "Unknown" if entry["ratio"] is None else f"{entry['ratio']:.3f}"
        if "target" in entry:
            text += f", {'met' if entry['met'] else 'MISSED'}: {entry['target']}"
        return text
    cells = [f"{entry['speed'] / 1e9:.3f} GB/s"] if "speed" in entry else []
    if "spread" in entry:
        cells.append(f"range {entry['spread']:.0%}")
    if "cpu_per_byte" in entry:
        cells.append(f"{entry['cpu_per_byte'] * 1e12:.0f} CPU-ms per GB")
    return ", ".join(cells) or ", ".join(f"{key} {value}" for key, value in entry.items())


def _headlines(results: Results) -> Iterator[str]:
    yield from (_row("GB/s", "Headrace", "The fastest other", "Ratio"), _row(*["---"] * 4))
    for title, speeds in bars(results).items():
        others = [label for label in speeds if label not in ("Headrace", LINK)]
        if "Headrace" in speeds and others:
            ours, best = speeds["Headrace"], speeds[others[0]]
            yield _row(title, f"{ours:.3g}", f"{others[0]} {best:.3g}", f"{ours / best:.2f}")


def _lines(results: Results, machine: Mapping[str, str]) -> Iterator[str]:
    yield from ("# Side by side", "", *_headlines(results))
    yield from ("", _row("Of this run", ""), _row("---", "---"))
    yield from (_row(*fact) for fact in machine.items())
    for script, tables in results.items():
        yield from ("", f"## {script}", "", _row("Work", "Row", "Figure"), _row(*["---"] * 3))
        for work, entries in tables.items():
            yield from (_row(work, name, _figure(entry)) for name, entry in entries.items())


def table(results: Results, machine: Mapping[str, str]) -> str:
    """In Markdown."""
    return "\n".join(_lines(results, machine)) + "\n"


def bars(results: Results) -> dict[str, dict[str, float]]:
    """For each panel that was measured, its speeds in GB/s, the fastest first."""
    panels = {}
    for title, (script, work, patterns) in PANELS.items():
        entries = results.get(script, {}).get(work, {})
        speeds = [
            (entry["speed"] / 1e9, label)
            for label, pattern in patterns.items()
            for name, entry in entries.items()
            if "speed" in entry and re.fullmatch(pattern, name)
        ]
        best: dict[str, float] = {}
        for speed, label in sorted(speeds, reverse=True):
            best.setdefault(label, speed)
        if best:
            panels[title] = best
    return panels


def draw(results: Results, machine: Mapping[str, str], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = bars(results)
    rows = max(math.ceil(len(panels) / 2), 1)
    figure = Figure(figsize=(9, 0.6 + 1.3 * rows), layout="constrained")
    place = machine.get("GPUs and driver", machine["Device"])
    figure.suptitle(f"GB/s, with each peer at its best\n{place}; {machine['CPUs']}", size="medium")
    for number, (title, speeds) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, number)
        colours = ["#0b6e99" if label == "Headrace" else "#b0b7bd" for label in speeds]
        drawn = axes.barh(list(speeds), list(speeds.values()), color=colours)
        axes.bar_label(drawn, fmt="%.3g", padding=3)
        axes.set_title(title, loc="left", size="medium")
        axes.set(xticks=[], xmargin=0.15, frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # As text, it takes half the room.
        figure.savefig(path, metadata={"Date": None, "Creator": None})
