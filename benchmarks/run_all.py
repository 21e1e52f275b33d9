#!/usr/bin/env python3
"""Runs the benchmarks one after another, and writes their table and their chart."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import report

HERE = Path(__file__).resolve().parent
SCRIPTS = {"bytes": "compare.py", "models": "models/run.py"} | {
    name: f"models/run_{name}.py"
    for name in (
        *("safetensors", "kvikio", "transformers", "checkpoints"),
        *("matmul", "chunks", "replicas", "remote"),
    )
}
ON_TMPFS = ("checkpoints", "chunks", "replicas")  # A disk would add only waiting to these.
PACKAGES = re.compile(
    r"boto3|cupy.*|.*safetensors|instanttensor|kvikio.*|runai.*|torch|transformers"
)


def flags_for(name: str, arguments: argparse.Namespace) -> list[str]:
    folder = arguments.tmpfs if name in ON_TMPFS else arguments.folder
    device, flags = arguments.device, [f"--folder={folder}"]
    if name == "bytes":
        mib = max(16, round(4096 * arguments.scale))
        return [*flags, f"--device={'host' if device == 'cpu' else device}", f"--mib={mib}"]
    if name in ("models", "matmul"):
        flags.append(f"--tmpfs={arguments.tmpfs}")
    return [*flags, f"--device={device}", f"--scale={arguments.scale}", "--seconds=1800"]


def run(name: str, arguments: argparse.Namespace) -> report.Tables:
    """What it measured, even if it then failed."""
    output = arguments.output / f"{name}.json"
    output.unlink(missing_ok=True)
    print(f"== {name}", flush=True)
    command = [sys.executable, str(HERE / SCRIPTS[name]), f"--json={output}"]
    status = subprocess.run(command + flags_for(name, arguments)).returncode
    tables: report.Tables = json.loads(output.read_text()) if output.exists() else {}
    if status != 0:
        tables[report.UNFINISHED] = {SCRIPTS[name]: {"failed": f"it ended with status {status}"}}
    return tables


def describe_machine(arguments: argparse.Namespace) -> dict[str, str]:
    import headrace as hr

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    facts = {
        "CPUs": f"{len(os.sched_getaffinity(0))} of {cpu[1] if cpu else platform.machine()}",
        "Linux": platform.release(),
        "Device": arguments.device,
        "On tmpfs": ", ".join((*ON_TMPFS, "matmul's inputs", "the tmpfs rows of models")),
        "Scale of the data": f"{arguments.scale:g}",
    }
    if arguments.device != "cpu" and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpus = subprocess.run(query, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        facts["GPUs and driver"] = "; ".join(gpus)
    found = {each.name: each.version for each in importlib.metadata.distributions()}
    peers = {name: found[name] for name in sorted(found) if PACKAGES.fullmatch(name)}
    return facts | {"headrace": hr.__version__} | peers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=HERE.parent / "build/comparison")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk; needs 25 GB")
    parser.add_argument("--tmpfs", type=Path, default="/dev/shm", help="needs 27 GB")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu")
    parser.add_argument("--scale", type=float, default=1, help="shrinks the data, such as 0.01")
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    arguments = parser.parse_args()
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    for folder in (arguments.folder, arguments.tmpfs):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(arguments)
    (arguments.output / "machine.json").write_text(json.dumps(machine, indent=2))
    results = {name: run(name, arguments) for name in SCRIPTS if name in arguments.only}
    (arguments.output / "table.md").write_text(report.table(results, machine))
    report.draw(results, machine, arguments.output / "chart.svg")
    print(f"The table and the chart are in {arguments.output}")
    if unfinished := [name for name, tables in results.items() if report.UNFINISHED in tables]:
        sys.exit(f"these did not finish: {', '.join(unfinished)}")


if __name__ == "__main__":
    main()
