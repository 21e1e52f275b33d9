import os
import runpy
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from conftest import BUILD, ROOT

report = runpy.run_path(str(ROOT / "benchmarks/report.py"))
targets = runpy.run_path(str(ROOT / "benchmarks/targets.py"))

RESULTS = {
    "models": {
        "warm": {
            "headrace": {"speed": 3e9, "spread": 0.25},
            "headrace verify=False": {"speed": 9e9},
            "safetensors mmap": {"speed": 1e9},
            "safetensors pread": {"speed": 4e9},
            "safetensors other": {"failed": "one setting of several"},
            "fastsafetensors one,two": {"speed": 2e9},
            "fastsafetensors buffered, iterating": {"speed": 8e9},
            "instanttensor MMAP": {"failed": "a | b\n<c>"},
            "load / best peer": {"ratio": 0.75, "target": ">= 1", "met": False},
        }
    }
}


def test_the_chart_has_headraces_default_and_each_peers_best_even_if_that_wins():
    (speeds,) = report["bars"](RESULTS).values()
    assert list(speeds.items()) == [("safetensors", 4), ("Headrace", 3), ("fastsafetensors", 2)]


def test_the_table_shows_misses_and_failures_as_plain_text():
    lines = report["table"](RESULTS, {"torch": "2.1"}).splitlines()
    assert {
        "| A cached model | 3.00 | safetensors 4.00 | 0.75 |",
        "Left out where it could not be run: InstantTensor",
        "| torch | 2.1 |",
        "| warm | headrace | 3.000 GB/s, range 25% |",
        r"| warm | instanttensor MMAP | Failed: a \| b \<c> |",
        "| warm | load / best peer | 0.750, MISSED: >= 1 |",
    } <= set(lines)


def test_a_target_is_held_against_the_lower_ceiling_and_the_peers_fastest_setting():
    rows = {
        "link": {"speed": 50},
        "page cache": {"speed": 40},
        "Headrace": {"speed": 40, "cpu_per_byte": 3},
        "kvikIO defaults": {"speed": 5, "cpu_per_byte": 1},
        "kvikIO threads=8": {"speed": 20, "cpu_per_byte": 4},
    }
    assert targets["verdicts"]("warm-read", rows) == {
        "read / ceiling": (1, ">= 0.98", True),
        "read / kvikIO": (2, ">= 1.1", True),
        "CPU time / kvikIO's": (0.75, "<= 0.5", False),
    }


@pytest.mark.parametrize(("device", "status"), [("cpu", 0), ("cuda:99", 1)])
def test_a_run_writes_what_it_measured_and_owns_up_to_the_rest(tmp_path, device, status):
    command = [sys.executable, ROOT / "benchmarks/run_all.py", "--only=bytes", "--scale=0.001"]
    command += [f"--device={device}", f"--folder={BUILD}", f"--output={tmp_path}"]
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    table = (tmp_path / "table.md").read_text()
    assert ("| warm-read | Headrace | " in table) == (status == 0)
    assert ("| unfinished | compare.py | Failed" in table) == (status == 1)
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")
