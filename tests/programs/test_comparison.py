import json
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


def run_all(folder, device):
    command = [sys.executable, ROOT / "benchmarks/run_all.py", "--only=bytes", "--scale=0.001"]
    command += [f"--device={device}", f"--folder={BUILD}", f"--output={folder}"]
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ElementTree.parse(folder / "chart.svg").getroot().tag.endswith("svg")
    return result, (folder / "table.md").read_text()


def test_a_run_measures_every_workload_and_its_ratios_follow_from_the_speeds(tmp_path):
    result, table = run_all(tmp_path, "cpu")
    assert result.returncode == 0, result.stderr
    tables = json.loads((tmp_path / "bytes.json").read_text())
    speeds = {
        workload: {name: row["speed"] for name, row in rows.items() if "speed" in row}
        for workload, rows in tables.items()
    }
    gathers = {f"{who}, {row}" for who in ("Headrace", "pread") for row in ("4 KiB", "512 B")}
    for workload, rows in {
        "warm-read": {"page cache", "Headrace, with checksum", "CRC-32C alone", "read plus copy"},
        "first-read": {"Headrace", "Headrace, warm"},
        "warm-rows": {"Headrace, whole file", *gathers},
        "cached-write": {"Headrace"},
        "durable-write": {"disk", "Headrace"},
        "cold-read": {"disk", "Headrace", "Headrace, next load"},
        "cold-rows": {"Headrace"},
    }.items():
        assert rows <= set(speeds[workload]), workload
    assert list(tables["planning"]) == ["1000000 extents"]
    assert list(tables["memory"]) == [f"{n} MiB, {it}" for n in (8, 80) for it in ("cold", "warm")]
    for workload, ratio, ours, rival in [
        ("warm-rows", "4 KiB / whole file", "Headrace, 4 KiB", "Headrace, whole file"),
        ("warm-rows", "512 B / pread", "Headrace, 512 B", "pread, 512 B"),
        ("durable-write", "write / disk", "Headrace", "disk"),
    ]:
        expected = speeds[workload][ours] / speeds[workload][rival]
        assert tables[workload][ratio]["ratio"] == pytest.approx(expected)
    assert f"| warm-read | Headrace | {speeds['warm-read']['Headrace'] / 1e9:.3f} GB/s" in table
    assert "| unfinished |" not in table


def test_a_run_that_fails_says_so_in_its_table(tmp_path):
    result, table = run_all(tmp_path, "cuda:99")
    assert result.returncode == 1
    assert "| unfinished | compare.py | Failed" in table
    assert "| warm-read |" not in table
