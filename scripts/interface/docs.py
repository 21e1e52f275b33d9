"""Finds the facts that the user docs show, from the words in each page's code."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from interface import Fact

DEVELOPER_PAGES = {"architecture.md", "testing.md"}
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(r"(?:\w+/)?examples/[\w/.]*\w")
SUFFIXES = {".c": "c", ".cpp": "cpp", ".cu": "cpp", ".py": "python", ".rs": "rust"}
COMMENT = re.compile(r'""".*?"""|/\*.*?\*/|(?<!\S)(?://|# )[^\n]*', re.DOTALL)


def _code_of_page(text: str, language: str) -> str:
    """Inline code is in the languages of the page's blocks, or without any in C++ and Python."""
    blocks = FENCE.findall(text)
    languages = {label for label, _ in blocks} & {*SUFFIXES.values(), "julia"} or {"cpp", "python"}
    if language not in {*languages, "command"}:
        return ""
    labels = {"", "console", "sh"} if language == "command" else {language}
    inline = [code for _, code in re.findall(r"(`+)(.+?)\1", FENCE.sub("", text), re.DOTALL)]
    return ";".join(inline + [COMMENT.sub("", code) for label, code in blocks if label in labels])


def _code_of_file(path: Path, language: str) -> str:
    if path.suffix == ".md":
        return _code_of_page(path.read_text(), language)
    if path.suffix == ".ipynb":
        forms = {"code": "```python\n{}\n```\n"}
        cells = json.loads(path.read_text())["cells"]
        page = [forms.get(it["cell_type"], "{}\n").format("".join(it["source"])) for it in cells]
        return _code_of_page("".join(page), language)
    return COMMENT.sub("", path.read_text()) if SUFFIXES.get(path.suffix) == language else ""


def _words(code: str) -> set[str]:
    words = set(re.findall(r"\w+", code))
    words |= set(re.findall(r"(?<![\w-])--?[a-zA-Z][-\w]*|\bheadrace [a-z]+", code))
    # `Name()` stands for a C++ type that is made from arguments, and not from named fields.
    words |= {f"{name}()" for name in re.findall(r"\b([A-Z]\w+)(?: \w+)?[({](?!\.)", code)}
    # The pages abbreviate: "each has an `_async` form", and `open` beside `headrace_file`.
    if "_async" in words:
        words |= {f"{word}_async" for word in words}
    handles = [word for word in words if word.startswith("headrace_")]
    return words | {f"{handle}_{word}" for handle in handles for word in words}


def pages(root: Path, language: str) -> Iterator[set[str]]:
    """The words that each user page, and each example that one names, has in this language."""
    paths = {root / "README.md", *(root / "docs").rglob("*.md")}
    paths = {path for path in paths if path.name not in DEVELOPER_PAGES}
    text = "\n".join(path.read_text() for path in paths)
    crate_examples = [f"rust/examples/{name}.rs" for name in re.findall(r"--example (\w+)", text)]
    for name in EXAMPLE.findall(text) + crate_examples:
        paths |= {path for path in (root / name, *(root / name).rglob("*")) if path.is_file()}
    return (_words(_code_of_file(path, language)) for path in paths)


def shown(facts: list[Fact], vocabularies: Iterable[set[str]]) -> set[str]:
    """The lines of the facts that some page shows."""
    found: set[Fact] = set()
    for words in vocabularies:
        count = 0
        while count < (count := len(words)):
            here = [fact for fact in facts if words.issuperset(fact.words)]
            words = words.union(*(re.findall(r"\b(?:[A-Z]|headrace_)\w+", it.types) for it in here))
            found.update(here)
    # A bare name says nothing beside a line with a detail. A field follows all the earlier ones,
    # and the nearest of those says enough about the order.
    detailed = {fact.name for fact in found if fact.detail}
    kept = [it for it in facts if it in found and (it.detail or it.name not in detailed)]
    order = {fact.name: fact.line for fact in kept if fact.detail.startswith("follows ")}
    return {*order.values(), *(it.line for it in kept if not it.detail.startswith("follows "))}
