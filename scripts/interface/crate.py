"""The public items of the Rust crate. It relies on the layout that rustfmt gives."""

import re
from collections.abc import Iterator

from interface import ROOT, Fact

# An item at the left margin: its attributes, its head, and its body if it has one.
ITEM = re.compile(r"^((?:#\[.*\n)*)(\w[^{;]*)(?:;|\{\}|\{\n(?s:(.*?))^\})", re.MULTILINE)
FUNCTION = re.compile(r"^    (pub (?:const |unsafe )*fn (?:\[[^\]]*\]|[^{;])*)", re.MULTILINE)
VARIANT = re.compile(r"^    (\w+)(\(.*\))?.*,$", re.MULTILINE)
FIELD = re.compile(r"^    pub (\w+): (.*),$", re.MULTILINE)


def _one_line(text: str) -> str:
    return re.sub(r"(?<=\() |,? (?=\))|,$", "", " ".join(text.split()))


def _fact(path: tuple[str, ...], detail: str) -> Fact:
    return Fact("::".join(("headrace", *path)), detail, path, types=detail)


def _item(attributes: str, head: str, body: str, exported: set[str]) -> Iterator[Fact]:
    if declared := re.match(r"pub (?:unsafe |const )*\w+ (\w+)", head):
        name = declared[1]
        # A tuple struct's fields are private.
        yield _fact((name,), re.sub(r"^(pub struct [^(]*)\(.*", r"\1", head))
        for derived in re.findall(r"derive\((.*)\)", attributes):
            yield from (_fact((name,), f"derives {trait}") for trait in derived.split(", "))
        members = VARIANT if head.startswith("pub enum") else FIELD
        yield from (_fact((name, member), rest) for member, rest in members.findall(body))
    elif implemented := re.match(r"(?:unsafe )?impl(?:<.*?>)? (?:.* for )?(\w+)", head):
        # What is implemented for a foreign type belongs to the crate's own name in the head.
        candidates = implemented[1], *re.findall(r"\w+", head)
        name = next((it for it in candidates if it in exported), implemented[1])
        if " for " in head and "sealed::" not in head:
            yield _fact((name,), head)
        for function in map(_one_line, FUNCTION.findall(body)):
            yield _fact((name, re.findall(r"fn (\w+)", function)[0]), f"{head}: {function}")


def facts() -> Iterator[Fact]:
    folder = ROOT / "rust/src"
    exports = re.findall(r"^pub use (\w+)::([^;]*);", (folder / "lib.rs").read_text(), re.MULTILINE)
    exported = {name for _, names in exports for name in re.findall(r"\w+", names)}
    yield from (_fact((name,), "") for name in exported)
    for module, _ in exports:
        source = re.sub(r"^ *//.*\n", "", (folder / f"{module}.rs").read_text(), flags=re.MULTILINE)
        for attributes, head, body in ITEM.findall(source):
            yield from _item(attributes, _one_line(head), body, exported)
