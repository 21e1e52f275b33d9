"""The public declarations of C and C++, from Clang's syntax tree."""

import json
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from interface import ROOT, Fact

Node = dict[str, Any]

LANGUAGES = {"c": ("*.h", "c", "c99"), "cpp": ("*.hpp", "c++", "c++20")}
SCOPES = {"NamespaceDecl", "CXXRecordDecl", "RecordDecl"}
TEMPLATES = {"ClassTemplateDecl", "FunctionTemplateDecl"}
FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
UNLISTED = {"FriendDecl", "TemplateTypeParmDecl", "NonTypeTemplateParmDecl", "UsingShadowDecl"}


def declarations(language: str) -> Iterator[tuple[str, Node]]:
    """Each with its scope, such as `headrace::File::`. As in Doxygen, an enum is no scope."""
    pattern, name, standard = LANGUAGES[language]
    headers = sorted((ROOT / "include/headrace").glob(pattern))
    source = "".join(f"#include <headrace/{header.name}>\n" for header in headers)
    command = ["clang-19", "-x", name, f"-std={standard}", f"-I{ROOT / 'include'}"]
    command += ["-fsyntax-only", "-", "-Xclang", "-ast-dump=json"]
    if language == "cpp":  # The standard library's tree is huge.
        command += ["-Xclang", "-ast-dump-filter=headrace"]
    dump = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True)
    trees = json.loads("[" + dump.stdout.replace("\n}\n{", "\n},{") + "]")
    for top in trees if language == "cpp" else trees[0]["inner"]:
        found = list(_public(top, ""))
        if any((scope + _name(node)).lower().startswith("headrace") for scope, node in found):
            yield from found


def _name(node: Node) -> str:
    return str(node.get("name", ""))


def _children(node: Node, kind: str) -> list[Node]:
    return [child for child in node.get("inner", ()) if child.get("kind") == kind]


def _public(node: Node, scope: str) -> Iterator[tuple[str, Node]]:
    kind, name = node.get("kind", ""), _name(node)
    if not kind.endswith("Decl") or kind in UNLISTED or node.get("isImplicit") or name == "detail":
        return
    if "parentDeclContextId" in node:  # A definition outside its class.
        return
    if kind.endswith("RecordDecl") and not node.get("completeDefinition"):
        return
    yield scope, node
    if kind in TEMPLATES:  # After its parameters come the pattern and then its instances.
        yield from _public(next(it for it in node["inner"] if _name(it) == name), scope)
    elif kind in SCOPES or kind == "EnumDecl":
        inner = f"{scope}{name}::" if kind in SCOPES else scope
        access = "private" if node.get("tagUsed") == "class" else "public"
        for child in node.get("inner", ()):
            if child.get("kind") == "AccessSpecDecl":
                access = child["access"]
            elif access != "private":
                yield from _public(child, inner)


def _calls(function: Node) -> Iterator[str]:
    """One for each number of arguments, so that a new optional parameter takes no line away."""
    parameters = _children(function, "ParmVarDecl")
    types = [parameter["type"]["qualType"] for parameter in parameters]
    result, _, qualifiers = function["type"]["qualType"].rpartition(f"({', '.join(types)})")
    if not result:  # C's `(void)`.
        result, _, qualifiers = function["type"]["qualType"].rpartition("(void)")
    is_static = function.get("storageClass") == "static"
    required = sum("init" not in parameter for parameter in parameters)
    for count in range(required, len(types) + 1):
        call = f"({', '.join(types[:count])}){qualifiers} -> {result.strip()}"
        yield f"{call}, static" if is_static else call


def _explicit_value(node: Node) -> int | None:
    if node.get("kind") == "ConstantExpr":
        return int(node["value"])
    values = (_explicit_value(child) for child in node.get("inner", ()))
    return next((value for value in values if value is not None), None)


def _fact(name: str, detail: str = "", *, also: str = "") -> Fact:
    """Syntax calls an operator or a range's ends, so a page that shows the class shows those."""
    path = re.sub(r"<.*|::(operator\b.*|begin|end)$", "", name).removeprefix("headrace::")
    return Fact(name, detail, (*path.split("::"), *also.split()), types=detail)


def _enumerators(scope: str, enum: Node, language: str) -> Iterator[Fact]:
    value = -1
    for constant in _children(enum, "EnumConstantDecl"):
        given = _explicit_value(constant)
        value = value + 1 if given is None else given
        yield _fact(scope + _name(constant), f"= {value}" if language == "c" else "")


def _field(scope: str, node: Node, earlier: list[str], language: str) -> Iterator[Fact]:
    """A field's place matters to C's binaries, and where a page fills a C++ struct by position.
    Initializers that name their fields need only the order."""
    name, owner = scope + _name(node), scope.split("::")[-2]
    yield _fact(name, node["type"]["qualType"])
    place = f"is field {len(earlier)}"
    if language == "cpp":
        yield Fact(name, place, (f"{owner}()",))
        yield from (_fact(name, f"follows {other}", also=other) for other in earlier)
    else:  # Every option struct starts with its size, which no program names.
        yield _fact(name, place) if earlier else Fact(name, place, (owner,))


def facts(language: str) -> Iterator[Fact]:
    fields: defaultdict[str, list[str]] = defaultdict(list)
    for scope, node in declarations(language):
        kind, name = node["kind"], scope + _name(node)
        if kind in FUNCTIONS and not node.get("explicitlyDeleted"):
            made = f"{scope.split('::')[-2]}()" if kind == "CXXConstructorDecl" else ""
            yield from (_fact(name, call, also=made) for call in _calls(node))
        elif kind == "EnumDecl":
            yield from _enumerators(
                f"{name}::" if "scopedEnumTag" in node else scope, node, language
            )
        elif kind == "FieldDecl":
            yield from _field(scope, node, fields[scope], language)
            fields[scope].append(_name(node))
        elif kind in {"TypedefDecl", "TypeAliasDecl", "VarDecl"}:
            yield _fact(name, node["type"]["qualType"])
        elif kind.endswith("RecordDecl") or kind == "ConceptDecl":
            yield _fact(name)
            bases = [base for base in node.get("bases", ()) if base["access"] == "public"]
            yield from (_fact(name, f"is a {base['type']['qualType']}") for base in bases)
