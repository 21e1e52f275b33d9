"""Holds what the user docs show against its record. Usage: check_interface.py [--record]

`--record` adds what the docs newly show, and drops what has gone with an upgrade step.
"""

import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from interface import ROOT, Fact, command, crate, docs, headers, package

# Each part has a record of its name, and a title that starts its entries in CHANGELOG.md.
PARTS: dict[str, tuple[str, Callable[[], Iterable[Fact]]]] = {
    "c": ("C", partial(headers.facts, "c")),
    "command": ("Command", command.facts),
    "cpp": ("C++", partial(headers.facts, "cpp")),
    "python": ("Python", package.facts),
    "rust": ("Rust", crate.facts),
}
HEADING = "Names and signatures"
FORM = "- {} `{}`: what changed. Upgrade: what to do."


def names_with_steps(changelog: str, title: str) -> set[str]:
    """An old step, or one for a change of behaviour, does not excuse a new break."""
    visible = re.sub(r"<!--.*?-->|```.*?```", "", changelog, flags=re.DOTALL)
    section = visible.partition("\n## Unreleased\n")[2].partition("\n## ")[0]
    section = section.partition(f"\n### {HEADING}\n")[2].partition("\n### ")[0]
    entry = rf"^- {re.escape(title)} ((?:`[^`]+`(?:, )?)+): \S.* Upgrade: \S+ \S"
    heads = re.findall(entry, re.sub(r"\n +", " ", section), re.MULTILINE)
    return {name for head in heads for name in re.findall(r"`([^`]+)`", head)}


def name_of(line: str) -> str:
    return line.partition(" | ")[0]


def excused(recorded: set[str], present: set[str], steps: set[str]) -> set[str]:
    """The step for a name that has gone altogether also covers its members and parameters."""
    gone = steps & set(map(name_of, recorded)) - set(map(name_of, present))
    members = tuple(name + mark for name in gone for mark in ".:([ ")
    # A line about the order of two fields goes with the step for either of them.
    return {
        line
        for line in recorded - present
        if line.startswith(members) or steps & {name_of(line), re.sub(r"\w+ \| follows ", "", line)}
    }


def faults(root: Path, part: str, facts: list[Fact], may_record: bool) -> list[str]:
    title, record = PARTS[part][0], root / f"tests/interface/{part}.txt"
    present = {fact.line for fact in facts}
    shown = docs.shown(facts, docs.pages(root, part))
    steps = names_with_steps((root / "CHANGELOG.md").read_text(), title)
    promised = set(record.read_text().splitlines()) if record.exists() else set()
    promised -= excused(promised, present, steps)
    if may_record:
        promised |= shown
        record.write_text("".join(f"{line}\n" for line in sorted(promised)))
    broken = sorted(promised - present)
    found = [f"{record.name}: gone or changed: {line}" for line in broken]
    if broken:
        example = FORM.format(title, name_of(broken[0]))
        found.append(f'Restore it, or add this under "{HEADING}" in CHANGELOG.md:\n{example}')
    new = sorted(shown - promised)
    return found + [f"{record.name}: the docs now show it, so --record it: {it}" for it in new]


def main(arguments: list[str]) -> int:
    if arguments not in ([], ["--record"]):
        print(__doc__, file=sys.stderr)
        return 2
    found = [
        fault
        for part, (_, facts) in PARTS.items()
        for fault in faults(ROOT, part, list(facts()), bool(arguments))
    ]
    sys.stderr.writelines(f"{fault}\n" for fault in found)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
