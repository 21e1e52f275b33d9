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


def _digits(speed: float) -> str:
    return f"{speed:#.3g}".rstrip(".")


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
            yield _row(title, _digits(ours), f"{others[0]} {_digits(best)}", f"{ours / best:.2f}")


def _left_out(results: Results) -> str:
    """Names the contenders that lack a bar for a failure, so that none seems to have lost."""
    drawn = bars(results)
    failed = {
        label: None
        for title, label, entry in _panel_entries(results)
        if "failed" in entry and label not in drawn.get(title, {})
    }
    return f"Left out where it could not be run: {', '.join(failed)}" if failed else ""


def _lines(results: Results, machine: Mapping[str, str]) -> Iterator[str]:
    yield from ("# Side by side", "", *_headlines(results))
    if note := _left_out(results):
        yield from ("", note)
    yield from ("", _row("Of this run", ""), _row("---", "---"))
    yield from (_row(*fact) for fact in machine.items())
    for script, tables in results.items():
        yield from ("", f"## {script}", "", _row("Work", "Row", "Figure"), _row(*["---"] * 3))
        for work, entries in tables.items():
            yield from (_row(work, name, _figure(entry)) for name, entry in entries.items())


def table(results: Results, machine: Mapping[str, str]) -> str:
    """In Markdown."""
    return "\n".join(_lines(results, machine)) + "\n"


def _panel_entries(results: Results) -> Iterator[tuple[str, str, Entry]]:
    """Each row that belongs to a bar, after the panel's title and the bar's label."""
    for title, (script, work, patterns) in PANELS.items():
        for label, pattern in patterns.items():
            for name, entry in results.get(script, {}).get(work, {}).items():
                if re.fullmatch(pattern, name):
                    yield title, label, entry


def bars(results: Results) -> dict[str, dict[str, float]]:
    """For each panel that was measured, its speeds in GB/s, the fastest first."""
    panels: dict[str, dict[str, float]] = {}
    for title, label, entry in _panel_entries(results):
        if "speed" in entry:
            speeds = panels.setdefault(title, {})
            speeds[label] = max(speeds.get(label, 0), entry["speed"] / 1e9)
    return {
        title: dict(sorted(speeds.items(), key=lambda bar: -bar[1]))
        for title, speeds in panels.items()
    }


def draw(results: Results, machine: Mapping[str, str], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = bars(results)
    rows = max(math.ceil(len(panels) / 2), 1)
    figure = Figure(figsize=(9, 0.6 + 1.3 * rows), layout="constrained")
    place = machine.get("GPUs and driver", machine["Device"])
    figure.suptitle(f"GB/s, with each peer at its best\n{place}; {machine['CPUs']}", size="medium")
    if note := _left_out(results):
        figure.supxlabel(note, size="small")
    for number, (title, speeds) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, number)
        colours = ["#0b6e99" if label == "Headrace" else "#b0b7bd" for label in speeds]
        drawn = axes.barh(list(speeds), list(speeds.values()), color=colours)
        axes.bar_label(drawn, fmt=_digits, padding=3)
        axes.set_title(title, loc="left", size="medium")
        axes.set(xticks=[], xmargin=0.15, frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # As text, it takes half the room.
        figure.savefig(path, metadata={"Date": None, "Creator": None})
