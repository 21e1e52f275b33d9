#!/usr/bin/env python3
"""Runs a suite of tests, and keeps it from passing by running nothing.

Usage: run_suite.py gtest|pytest COMMAND...

The status is the command's own if that fails, and 77 if every test was skipped. It is 1 if there
was no test, or if a pattern of --gtest_filter matches none. With HEADRACE_STRICT_SKIPS=1, it is
also 1 if a test was skipped for a reason that skips.txt does not list.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

ALL_SKIPPED = 77
SKIPS = Path(__file__).with_name("skips.txt")
REPORT_FLAGS = {"gtest": "--gtest_output=xml:", "pytest": "--junitxml="}


def matches(pattern: str, text: str) -> bool:
    """As in GoogleTest, only * and ? are special."""
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, text) is not None


def is_listed(reason: str) -> bool:
    lines = SKIPS.read_text().splitlines()
    return any(matches(line, reason) for line in lines if line and not line.startswith("#"))


def gtest_names(command: list[str]) -> list[str]:
    """All of the program's tests, since the last filter on a command line wins."""
    flags = ["--gtest_filter=*", "--gtest_list_tests"]
    listing = subprocess.run([*command, *flags], stdout=subprocess.PIPE, text=True).stdout
    names, suite = [], ""
    for line in filter(str.strip, listing.splitlines()):
        if line.startswith(" "):
            names.append(suite + line.split()[0])
        else:
            suite = line.split()[0]
    return names


def unmatched_patterns(command: list[str]) -> list[str]:
    filters = [each.partition("=")[2] for each in command if each.startswith("--gtest_filter=")]
    patterns = [it for each in filters for it in each.replace("-", ":", 1).split(":") if it]
    names = gtest_names(command) if patterns else []
    return [it for it in patterns if not any(matches(it, name) for name in names)]


def skip_reason(framework: str, case: ElementTree.Element) -> str | None:
    """The reason on one line, or None if the test ran."""
    if case.get("status") == "notrun":
        return "the test is disabled"
    skipped = case.find("skipped")
    if skipped is None:
        return "no reason was given" if case.get("result") == "skipped" else None
    message = skipped.get("message", "")
    if framework == "gtest":
        message = message.partition("\n")[2]  # The first line is the place in the source.
    elif message == "collection skipped":
        message = (skipped.text or "").partition("Skipped: ")[2][:-2]  # It is the end of a tuple.
    return " ".join(message.split()) or "no reason was given"


def judge(reasons: list[str | None], is_strict: bool) -> int:
    """Prints the count of skips by reason, and gives the suite's status."""
    if not reasons:
        sys.exit("error: the suite has no tests")
    skips = Counter(filter(None, reasons))
    if skips:
        print(f"Skipped {skips.total()} of {len(reasons)} tests:")
    for reason, count in skips.most_common():
        print(f"{count:6}  {reason}{'' if is_listed(reason) else '  (not listed)'}")
    if is_strict and not all(map(is_listed, skips)):
        sys.stdout.flush()
        sys.exit(f"error: HEADRACE_STRICT_SKIPS=1 allows only the reasons that {SKIPS} lists")
    return ALL_SKIPPED if all(reasons) else 0


def run(framework: str, command: list[str]) -> int:
    if framework == "gtest" and (unmatched := unmatched_patterns(command)):
        sys.exit(f"error: no test matches {', '.join(unmatched)} in --gtest_filter")
    # Where the installer compiled nothing, each process would compile PyTorch's sources anew.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        flag = f"{REPORT_FLAGS[framework]}{report}"
        # A launcher such as mpirun may have left descriptors open for the command.
        status = subprocess.run([*command, flag], env=environment, close_fds=False).returncode
        if status < 0:
            print(f"error: signal {-status} ended the suite", file=sys.stderr)
            return 128 - status
        if status != 0:
            return 1 if status == ALL_SKIPPED else status
        if not report.exists():
            sys.exit("error: the suite ended before it wrote its report")
        cases = ElementTree.parse(report).iter("testcase")
    is_strict = os.environ.get("HEADRACE_STRICT_SKIPS") == "1"
    return judge([skip_reason(framework, case) for case in cases], is_strict)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in REPORT_FLAGS:
        sys.exit(__doc__)
    try:
        sys.exit(run(sys.argv[1], sys.argv[2:]))
    except OSError as error:
        sys.exit(f"error: {error}")
