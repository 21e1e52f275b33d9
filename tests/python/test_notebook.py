"""The notebook for learners. Its cells check their own answers, and `pytest -s` shows them."""

import json
import re
import shutil
from pathlib import Path

import pytest

import headrace as hr

NOTEBOOK = Path(__file__).parents[2] / "examples" / "first_kernels.ipynb"

pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")


def code_cells():
    return [it for it in json.loads(NOTEBOOK.read_text())["cells"] if it["cell_type"] == "code"]


def run_cells(with_gpu):
    import matplotlib

    matplotlib.use("agg")
    names = {}
    for cell in code_cells():
        if with_gpu or not cell["metadata"].get("tags"):
            exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
    names["figure"].canvas.draw()
    return names


def test_the_cells_that_need_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(hr, "gpu_count", lambda: 0)
    names = run_cells(with_gpu=False)
    assert "was given an array of float64" in capsys.readouterr().out
    assert names["tensor_cores"].signature.startswith("tensor_cores(const __half*")
    assert len(names["axes"].lines) == 1


def test_it_is_kept_with_the_outputs_of_one_whole_run():
    """scripts/run_notebook.py writes them, on a real GPU."""
    for count, cell in enumerate(code_cells(), 1):
        assert cell["outputs"], cell["id"]
        assert cell["execution_count"] == count, cell["id"]
        for output in cell["outputs"]:
            assert output["output_type"] != "error", cell["id"]
            assert output.get("name") != "stderr", cell["id"]
            text = "".join(output.get("text", ""))
            assert not re.search(r"(?<![\w/])/[\w.-]+/|Fake GPU", text), cell["id"]


@pytest.mark.real_gpu("matplotlib")
def test_every_cell():
    names = run_cells(with_gpu=True)
    assert (names["N"], names["M"], len(names["axes"].lines)) == (4096, 10_000, 6)
    assert names["timings"].by_events
    if shutil.which("ncu") and "ERR_NVGPUCTRPERM" not in names["profile"].stdout:
        assert names["profile"].stdout.count("GPU Speed Of Light Throughput") == 2
