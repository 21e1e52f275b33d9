"""Runs scripts in forks of one process, so that they share one import of PyTorch.

Each line of input is a command line in JSON. Each line of output is that script's exit status, and
what the scripts print goes to standard error.
"""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import torch  # noqa: F401


def run(script, arguments):
    os.dup2(2, 1)
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).parent)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    for line in sys.stdin:
        script, *arguments = json.loads(line)
        process = multiprocessing.get_context("fork").Process(target=run, args=(script, arguments))
        process.start()
        process.join()
        print(process.exitcode, flush=True)
