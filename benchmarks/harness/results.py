"""The result file: for each suite its tables, and where, when and with what they were measured."""

import datetime
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

SuiteResult = dict[str, Any]
Results = dict[str, SuiteResult]

PEERS = re.compile(
    r"boto3|cupy.*|.*safetensors|instanttensor|kvikio.*|nvidia.nvcomp.*|runai.model.streamer|torch"
    r"|accelerate|diffusers|h5py|tensorstore|transformers|zipnn"
)


def read(path: Path) -> Results:
    results: Results = json.loads(path.read_text())
    return results


def update(path: Path, suites: Results) -> Results:
    """Replaces the entries of these suites, and keeps the others."""
    results = (read(path) if path.exists() else {}) | suites
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")  # A run that is killed must not leave half a file.
    text = json.dumps(results, indent=1)
    draft.write_text(re.sub(r"\n {5,}|\n {4}(?=})", " ", text) + "\n")  # One line for each row.
    draft.replace(path)
    return results


def why_unfit(suite: SuiteResult) -> str | None:
    """Why a suite's figures cannot stand for the work that the performance page names."""
    if not suite["complete"]:
        return "it was run in part, or some of it failed"
    if suite["scale"] != 1:
        return "its data was scaled down"
    return None


def _output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True, timeout=60).strip()


def describe_run(device: str) -> SuiteResult:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} CPUs ({cpu[1] if cpu else platform.machine()})"
    machine += f", Linux {platform.release().partition('-')[0]}"
    if device != "cpu" and shutil.which("nvidia-smi"):
        query = ("--query-gpu=name,driver_version", "--format=csv,noheader")
        gpu = _output_of("nvidia-smi", f"--id={device.removeprefix('cuda:')}", *query)
        machine = f"{gpu.replace(', ', ', driver ')}, {machine}"
    # This process must not import Headrace, since a worker may need another build of it.
    script = f"import sys; sys.path = {sys.path}; import headrace; print(headrace.__version__)"
    names = {each.name for each in importlib.metadata.distributions()}
    return {
        "machine": machine,
        "device": device,
        "date": datetime.date.today().isoformat(),
        "version": _output_of(sys.executable, "-c", script),
        "peers": {
            name: importlib.metadata.version(name)
            for name in sorted(filter(PEERS.fullmatch, names))
        },
    }
