"""Talks to native/worker.cpp, which answers each line with one line of JSON."""

import json
import subprocess
import time
from functools import cache
from pathlib import Path

from harness.bench import Bench
from harness.worker import STALL_SECONDS, Values

Command = tuple[str | Path, ...]


def command_for(bench: Bench, path: Path, device: str) -> Command:
    program = bench.options.build / "bin/headrace_benchmark_worker"
    return program, path, "host" if device == "cpu" else device


def _start(command: Command) -> subprocess.Popen[str]:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


_running = cache(_start)


def ask(command: Command, request: str, fresh: bool = False) -> Values:
    """The program keeps running for the next request, unless `fresh`."""
    program = (_start if fresh else _running)(command)
    assert program.stdin
    assert program.stdout
    print(request, file=program.stdin, flush=True)
    if not (answer := program.stdout.readline()):
        _running.cache_clear()
        raise RuntimeError(f"the native worker ended with status {program.wait()} at '{request}'")
    if fresh:
        program.communicate()
        time.sleep(STALL_SECONDS)
    values: Values = json.loads(answer)
    return values
