"""Turns results into the tables and the chart of the docs. The same results give the same text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from harness.figures import CHART, HEADLINES, SECTIONS, Figure
from harness.results import Results

PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE_HEIGHT = 390, 115, 215, 20


class Measured(NamedTuple):
    figure: Figure
    ours: float
    others: dict[str, float]
    """The best comes first."""
    limits: dict[str, float]
    failed: list[str]
    """The alternatives that could not be run. They are named, so that none seems to have lost."""


def look_up(results: Results, figure: Figure) -> Measured | None:
    suite, _, name = figure.table.partition(":")
    table = results.get(suite, {}).get("tables", {}).get(name, {})
    unit = figure.unit

    def matches(pattern: str) -> list[dict[str, float]]:
        return [row for title, row in table.items() if re.fullmatch(pattern, title)]

    def values(patterns: Mapping[str, str]) -> dict[str, float]:
        found = {}
        for label, pattern in patterns.items():
            if rows := [row for row in matches(pattern) if row.get(unit.key) is not None]:
                found[label] = max(rows, key=lambda it: it.get("speed", 0))[unit.key] * unit.factor
        return found

    if not (ours := values({"": figure.ours})):
        return None
    others = dict(sorted(values(figure.others).items(), key=lambda it: _rank(figure, it[1])))
    failed = [it for it, pattern in figure.others.items() if matches(pattern) and it not in others]
    return Measured(figure, ours[""], others, values(figure.limits), failed)


def _rank(figure: Figure, value: float) -> float:
    return -value if figure.unit.more_is_better else value


def _measured(results: Results, figures: Iterable[Figure]) -> list[Measured]:
    return [found for figure in figures if (found := look_up(results, figure))]


def _number(value: float) -> str:
    """Three digits at most, or a whole number, with no zeros added."""
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    """The first row has the headings. A column with nothing under its heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    lines = zip(*((heading, "---", *cells) for heading, *cells in columns), strict=True)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _cells(measured: Measured) -> list[str]:
    figure, ours, others, limits, failed = measured
    best, speedup = [], ""
    if others:
        label, value = next(iter(others.items()))
        ratio = ours / value if figure.unit.more_is_better else value / ours
        best = [f"{label} {_number(value)}"]
        speedup = f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"
    return [
        figure.title,
        f"{_number(ours)} {figure.unit.name}",
        ", ".join(best + [f"{label} did not run" for label in failed]),
        speedup,
        ", ".join(f"{label} {_number(value)}" for label, value in limits.items()),
    ]


def table(results: Results, figures: Iterable[Figure], with_limits: bool = True) -> str:
    headings = ["Work", "Headrace", "Best alternative", "Speedup", "Limit"]
    rows = [headings, *map(_cells, _measured(results, figures))]
    return _markdown([row if with_limits else row[:-1] for row in rows])


def _runs(results: Results, figures: Iterable[Figure]) -> dict[tuple[str, str, str], list[str]]:
    """The suites that these figures come from, by machine, version and date."""
    runs = defaultdict(list)
    for name in dict.fromkeys(it.figure.table.split(":")[0] for it in _measured(results, figures)):
        suite = results[name]
        runs[suite["machine"], suite["version"], suite["date"] or ""].append(name)
    return runs


def _machines(results: Results) -> str:
    runs = _runs(results, (figure for section in SECTIONS.values() for figure in section))
    rows = [[", ".join(names), *run] for run, names in runs.items()]
    versions = defaultdict(set)
    for name in (name for names in runs.values() for name in names):
        for peer, version in results[name]["peers"].items():
            versions[peer].add(version)
    peers = ", ".join(f"{it} {' and '.join(sorted(versions[it]))}" for it in sorted(versions))
    return (
        _markdown([["Suites", "Machine", "Headrace", "Date"], *rows]) + f"\nLibraries: {peers}.\n"
    )


def _hardware(results: Results, figures: Iterable[Figure]) -> str:
    """The GPU, or without one the CPUs, which is the start of a machine's description."""
    names = (machine.split(",")[0] for machine, _, _ in _runs(results, figures))
    return " and ".join(dict.fromkeys(names))


def all_tables(results: Results) -> str:
    tables = [table(results, figures) for figures in SECTIONS.values()]
    return "\n".join([*filter(None, tables), _machines(results)])


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text)}</text>'


def _panel(measured: Measured, left: int, top: int) -> Iterator[str]:
    figure, unit = measured.figure, measured.figure.unit
    bars = {"Headrace": measured.ours} | measured.others
    title = f"{figure.title}, {unit.name}{'' if unit.more_is_better else ' (less is better)'}"
    yield _text(left, top, title, ' font-weight="bold"')
    labels = sorted(bars, key=lambda label: _rank(figure, bars[label])) + measured.failed
    for line, label in enumerate(labels, 1):
        x, y = left + LABEL_WIDTH, top + line * LINE_HEIGHT
        width = BAR_WIDTH * bars.get(label, 0) / max(bars.values())
        colour = "#0b6e99" if label == "Headrace" else "#b0b7bd"
        yield _text(x - 6, y, label, ' text-anchor="end"')
        yield f'<rect x="{x}" y="{y - 12}" width="{width:.1f}" height="15" fill="{colour}"/>'
        yield _text(x + width + 5, y, _number(bars[label]) if label in bars else "did not run")


def chart(results: Results) -> str:
    """An SVG of bar charts, two in a row."""
    panels, top = _measured(results, CHART), 58
    shapes = [_text(15, 24, f"{_hardware(results, CHART)}, with each library at its best settings")]
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, measured in enumerate(pair):
            shapes += _panel(measured, 15 + column * PANEL_WIDTH, top)
        top += LINE_HEIGHT * (3 + max(len(it.others) + len(it.failed) for it in pair))
    size = f'width="{2 * PANEL_WIDTH}" height="{top - LINE_HEIGHT}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _filled(page: Path, blocks: Mapping[str, str]) -> str:
    """The page's text, with each block between the markers of its name."""
    text = page.read_text()
    for name, block in blocks.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(opening)
        if closing not in rest:
            raise ValueError(f"{page} lacks the markers {opening} and {closing}")
        text = f"{before}{opening}\n{block}{closing}{rest.partition(closing)[2]}"
    return text


def documents(results: Results, root: Path) -> dict[Path, str]:
    """What each file of the docs that shows figures must hold."""
    page, readme = root / "docs/performance.md", root / "README.md"
    sections = {name: table(results, figures) for name, figures in SECTIONS.items()}
    headlines = table(results, HEADLINES, with_limits=False)
    headlines += (
        f"\nMeasured on {_hardware(results, HEADLINES)}, with each library at its best settings.\n"
    )
    return {
        page: _filled(page, sections | {"machines": _machines(results)}),
        root / "docs/comparison.svg": chart(results),
        readme: _filled(readme, {"figures": headlines}),
    }
