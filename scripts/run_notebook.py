#!/usr/bin/env python3
"""Run the notebook for learners on a real GPU, and write it with its outputs to the given file.

It needs nbclient and ipykernel. A cell that fails does not stop the others, but fails the script.
"""

import argparse
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples" / "first_kernels.ipynb"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    client = NotebookClient(
        notebook, timeout=180, allow_errors=True, coalesce_streams=True, record_timing=False
    )
    client.execute()
    nbformat.write(notebook, output)
    errors = [
        f"{cell.id}: {shown.ename}: {shown.evalue}"
        for cell in notebook.cells
        for shown in cell.get("outputs", ())
        if shown.output_type == "error"
    ]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
