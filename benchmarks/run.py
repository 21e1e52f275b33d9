#!/usr/bin/env python3
"""Measures Headrace beside its peers and the hardware's limits, with the bytes checked.

It measures the build in the folder that HEADRACE_BUILD names, or else in build/.
"""

import argparse
import compileall
import importlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from harness import report, results
from harness.bench import Bench, Options
from harness.figures import SHOWN_TABLES
from suites import SUITES

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("HEADRACE_BUILD", ROOT / "build")).absolute()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE[:TABLE,...]", help="the default is every suite")
    add("--list", action="store_true", help="list the suites and their tables")
    add("--shown", action="store_true", help="measure only the tables that the docs show")
    add("--device", default="cuda:0", help="cuda:N, or cpu")
    add("--folder", type=Path, default=Path(), help="a folder on the disk, with 35 GB free")
    add("--tmpfs", type=Path, default=Path("/dev/shm"), help="a folder in RAM, with 27 GB free")
    add("--scale", type=float, help="shrink the data by this factor, such as 0.1")
    add("--quick", action="store_true", help="a smoke test, with tiny data and one round")
    add("--seconds", type=float, help="the time limit of each suite, instead of its own")
    add("--against", type=Path, metavar="BUILD", help="the other build, for the suite `builds`")
    add(
        "--results",
        type=Path,
        default=BUILD / "comparison/results.json",
        help="the file in which each suite replaces its entry; tables and a chart go beside it",
    )
    add(
        "--publish",
        type=Path,
        metavar="RESULTS",
        help="measure nothing: copy the suites of this file to benchmarks/results.json, and "
        "rewrite the figures of the docs",
    )
    return parser


def shown(suite: str, tables: Iterable[str]) -> list[str]:
    return [table for table in tables if f"{suite}:{table}" in SHOWN_TABLES]


def choose(words: list[str], has_other_build: bool) -> dict[str, list[str]]:
    """The tables to measure, by their suites."""
    chosen: dict[str, list[str]] = {}
    for word in words or (name for name in SUITES if name != "builds" or has_other_build):
        name, _, tables = word.partition(":")
        if name not in SUITES:
            raise ValueError(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
        known = SUITES[name].tables
        for table in tables.split(",") if tables else known:
            if table not in known:
                raise ValueError(f"{name} has no table {table!r}; it has {', '.join(known)}")
            if table not in chosen.setdefault(name, []):
                chosen[name].append(table)
    return chosen


def check(arguments: argparse.Namespace, chosen: dict[str, list[str]]) -> None:
    if not chosen:
        raise ValueError("the docs show none of these tables")
    if arguments.scale is not None and not 0 < arguments.scale <= 1:
        raise ValueError("--scale must be above 0 and at most 1")
    if arguments.seconds is not None and not arguments.seconds > 0:
        raise ValueError("--seconds must be above 0")
    if not re.fullmatch(r"cpu|cuda:\d+", arguments.device):
        raise ValueError(f"--device must be cuda:N or cpu, not {arguments.device}")
    for folder in (arguments.folder, arguments.tmpfs):
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
    if "builds" in chosen and not arguments.against:
        raise ValueError("the suite `builds` needs --against")
    if arguments.against and not (arguments.against / "python/headrace").is_dir():
        raise ValueError(f"{arguments.against} is not a build folder: it lacks python/headrace")


def compile_package() -> None:
    """As pip does. Under PYTHONDONTWRITEBYTECODE, each first load would take 0.1 s to compile."""
    for folder, _, _ in os.walk(BUILD / "python/headrace", followlinks=True):
        compileall.compile_dir(folder, maxlevels=0, quiet=1)


def run_suite(
    name: str, tables: list[str], arguments: argparse.Namespace, run: results.SuiteResult
) -> bool:
    """Saves the results after each table, and gives whether nothing of Headrace's failed."""
    suite = SUITES[name]
    module = importlib.import_module(f"suites.{suite.module}")
    scale = arguments.scale or (suite.quick_scale if arguments.quick else 1)
    places = (BUILD, arguments.folder, arguments.tmpfs, arguments.device)
    options = Options(*places, scale, arguments.quick, arguments.against)
    needed = set(shown(name, suite.tables) or suite.tables)
    start = time.monotonic()
    with Bench(options, arguments.seconds or suite.seconds, suite.uses_torch) as bench:
        for table in tables:
            print(f"{name}:{table}", flush=True)
            bench.fill_table(table, getattr(module, table.replace("-", "_")))
            is_whole = needed <= bench.tables.keys() and not arguments.quick
            entry = {"scale": scale, "complete": bench.is_complete and is_whole}
            results.update(arguments.results, {name: run | entry | {"tables": bench.tables}})
    print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    return bench.is_complete


def publish(path: Path, names: list[str]) -> None:
    measured, fit = results.read(path), {}
    for name in names or measured:
        if reason := results.why_unfit(measured[name]) if name in measured else "it was not run":
            print(f"{name} is left as it is: {reason}")
        else:
            fit[name] = measured[name]
    published = results.update(ROOT / "benchmarks/results.json", fit)
    for page, text in report.documents(published, ROOT).items():
        page.write_text(text)


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_intermixed_args()
    if arguments.list:
        for name, suite in SUITES.items():
            print(f"{name}:{','.join(suite.tables)}\n    {suite.summary}")
        return
    try:
        if arguments.publish:
            publish(arguments.publish, arguments.suites)
            return
        chosen = choose(arguments.suites, bool(arguments.against))
        if arguments.shown:
            chosen = {name: kept for name in chosen if (kept := shown(name, chosen[name]))}
        check(arguments, chosen)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The files are removed then too.
    sys.path.insert(1, str(BUILD / "python"))
    compile_package()
    run = results.describe_run(arguments.device)
    failed = [name for name in chosen if not run_suite(name, chosen[name], arguments, run)]
    measured = results.read(arguments.results)
    arguments.results.with_suffix(".md").write_text(report.all_tables(measured))
    arguments.results.with_suffix(".svg").write_text(report.chart(measured))
    print(f"The results are in {arguments.results}, with tables and a chart beside it.")
    if failed:
        sys.exit(f"These suites did not finish: {', '.join(failed)}")


if __name__ == "__main__":
    main()
