"""Other processes and threads."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import headrace as hr

HEADRACE = Path(hr.__file__).parents[2] / "bin/headrace"


def _command(code, arguments, flags=()):
    program = "import sys\nimport headrace as hr\n" + textwrap.dedent(code)
    return [sys.executable, *flags, "-c", program, *map(str, arguments)]


def run_python(code, *arguments, flags=(), **variables):
    """The lines that it prints. It has `sys` and `hr`, and must end well with no complaint."""
    result = subprocess.run(
        _command(code, arguments, flags),
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@contextlib.contextmanager
def running_python(code, *arguments):
    """The same in the background. The end of the block kills it."""
    with subprocess.Popen(_command(code, arguments), stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def suite_command():
    """Starts pytest under run_suite.py, so that a nested run obeys the same rules on skips."""
    run_suite = Path(__file__).parents[1] / "run_suite.py"
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    return [sys.executable, run_suite, "pytest", *pytest]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.001)


def open_files():
    """The paths of this process's descriptors."""
    paths = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            paths.add(str(link.readlink()))
    return paths
