"""Reads the code blocks, links and headings of a Markdown page. docs/testing.md has the rules."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
CONTRIBUTOR_PAGES = {"CHANGELOG.md", "CONTRIBUTING.md", "architecture.md", "testing.md"}
USER_PAGES = [page for page in ALL_PAGES if page.name not in CONTRIBUTOR_PAGES]

FENCE = re.compile(r"^```(\w*)([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MARKS = {"file", "gpu", "lines", "skip"}


@dataclass
class Block:
    language: str
    marks: dict
    text: str
    line: int
    span: tuple
    """Where `text` starts and ends in the page."""
    output: "Block | None" = None
    """The block that shows what this one prints. A console block shows its own output."""


def code_blocks(page):
    """The blocks to run, in order. Raises `ValueError` for one that the tests would miss."""
    if hidden := re.search(r"\n\n {4}\S.*|\n +```.*", FENCE.sub("", page)):
        raise ValueError(f"an indented code block is never run: {hidden[0].strip()}")
    blocks = []
    for match in FENCE.finditer(page):
        marks = dict(word.partition("=")[::2] for word in shlex.split(match[2]))
        line = page.count("\n", 0, match.start()) + 1
        block = Block(match[1], marks, match[3], line, match.span(3))
        if unknown := marks.keys() - MARKS:
            raise ValueError(f"line {line}: unknown marks {sorted(unknown)}")
        if "skip" in marks and not marks["skip"]:
            raise ValueError(f"line {line}: skip needs a reason")
        if block.language == "output":
            if not blocks or blocks[-1].language != "python" or blocks[-1].output:
                raise ValueError(f"line {line}: an output block must follow a Python block")
            blocks[-1].output = block
        elif block.language in {"python", "sh", "console"} or marks.keys() & {"file", "skip"}:
            block.output = block if block.language == "console" else None
            blocks.append(block)
        elif block.language != "text":
            raise ValueError(f"line {line}: this block needs the mark file or skip")
    for block in blocks:
        if "skip" in block.marks and block.output:
            raise ValueError(f"line {block.line}: a skipped block cannot show output")
    return [block for block in blocks if "skip" not in block.marks]


def with_texts(page, replacements):
    """The page with new text in some blocks. `replacements` has (block, text), in page order."""
    for block, text in reversed(replacements):
        page = page[: block.span[0]] + text + page[block.span[1] :]
    return page


def anchors(page):
    """The anchors that GitHub makes for the page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(path):
    """The page's links within the repository, each as (file, anchor)."""
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", path.read_text()))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            file, _, anchor = target.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def broken_links(path):
    return [
        f"{file}#{anchor}".removesuffix("#")
        for file, anchor in links(path)
        if not file.exists() or (anchor and anchor not in anchors(file.read_text()))
    ]
