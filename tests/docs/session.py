"""Runs the code blocks of one page as a reader would, and masks what varies in their output."""

import json
import re
import subprocess
import sys

# One interpreter runs all of a page's Python, so that a block can use the names of earlier ones.
INTERPRETER = """
import contextlib, io, json, sys
names = {"__name__": "__main__"}
for request in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(json.loads(request), names)
    print(json.dumps(printed.getvalue()), flush=True)
"""
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)

TIME_OR_SPEED = re.compile(r"\d ?(?:[nuµm]?s|[kMGT]?(?:B|FLOP)/s)\b")
QUANTITY = re.compile(r"\d[\d.,]* ?(?:[nuµm]?s\b|[kKMGT]?i?(?:B|FLOP)(?:/s)?\b)?")
MACHINE_FACTS = [
    r"^ *note\b.*\n",  # Notes say what this machine lacks, or that it was busy.
    r"/var/tmp/\w+",
    r"^(?:File system|Host|On this machine,) .*",  # What bench says about the machine.
    r"^GDS is impossible(?s:.*)",  # The rest of the doctor's report describes the machine.
]


def masked(output):
    """The output's lines without times, speeds, facts about the machine and column padding."""
    output = re.sub("|".join(MACHINE_FACTS), "", output, flags=re.MULTILINE)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    return [QUANTITY.sub("#", line) if TIME_OR_SPEED.search(line) else line for line in lines]


class Session:
    """A folder, a shell and a Python interpreter. Code that fails raises `AssertionError`."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.options = {"cwd": folder, "env": environment, "text": True, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", INTERPRETER]
        self.python = subprocess.Popen(command, stdin=subprocess.PIPE, **self.options)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            self.python.kill()
        self.python.communicate(timeout=60)
        assert error_type or self.python.returncode == 0, "Python failed as it exited"

    def run(self, block):
        """Gives the text that the page should show as the block's output."""
        if "file" in block.marks:
            (self.folder / block.marks["file"]).write_text(block.text)
            return ""
        if block.language == "python":
            return self._run_python(block)
        if block.language == "sh":
            return self._run_shell(block.text, block)
        commands = COMMAND.findall(block.text)
        return "".join(f"$ {command}{self._run_shell(command, block)}" for command in commands)

    def _run_python(self, block):
        # The blank lines make a traceback's line numbers those of the page.
        print(json.dumps("\n" * block.line + block.text), file=self.python.stdin, flush=True)
        reply = self.python.stdout.readline()
        assert reply, f"the Python block at line {block.line} failed; see the captured stderr"
        return json.loads(reply)

    def _run_shell(self, script, block):
        command = ["bash", "-euo", "pipefail", "-c", script]
        result = subprocess.run(command, stdin=subprocess.DEVNULL, timeout=300, **self.options)
        assert result.returncode == 0, f"line {block.line}: {script}{result.stdout}"
        lines = result.stdout.splitlines(keepends=True)
        limit = int(block.marks.get("lines", len(lines)))
        return "".join(lines[:limit]) + ("...\n" if len(lines) > limit else "")
