"""The benchmarks' harness, the figures of the docs, and the suites that need no PyTorch."""

import json
import os
import re
import shutil
import sys
import time
from functools import partial
from xml.etree import ElementTree

import pytest
from conftest import BUILD, ROOT, Machine

sys.path.append(str(ROOT / "benchmarks"))
from harness import figures, report, results
from harness.bench import Bench, Job, Options, Peer
from suites import SUITES, overhead

PUBLISHED = ROOT / "benchmarks/results.json"
CACHED_MODEL = {
    "headrace": {"speed": 3e9},
    "headrace verify=False": {"speed": 9e9},
    "safetensors mmap": {"speed": 1e9},
    "safetensors pread": {"speed": 4e9},
    "safetensors other": {"failed": "one setting of several"},
    "fastsafetensors buffered": {"speed": 2e9},
    "fastsafetensors buffered, iterating": {"speed": 8e9},
    "instanttensor MMAP": {"failed": "it crashed"},
    "PCIe": {"speed": 55e9},
}
RUN = {"machine": "A GPU, 4 CPUs", "version": "9.9", "date": "2030-01-02", "peers": {}}
RESULTS = {"first-load": RUN | {"scale": 1, "complete": True, "tables": {"all-cpus": CACHED_MODEL}}}


def test_the_docs_show_what_the_result_file_holds():
    for path, text in report.documents(results.read(PUBLISHED), ROOT).items():
        assert path.read_text() == text, "run `benchmarks/run.py --publish benchmarks/results.json`"


def test_the_result_file_has_every_figure_of_the_docs():
    published = results.read(PUBLISHED)
    shown = [figure for section in figures.SECTIONS.values() for figure in section]
    assert [it.title for it in shown if not report.look_up(published, it)] == []


def test_a_table_has_headraces_default_and_the_best_peer_even_if_that_wins():
    assert report.table(RESULTS, [figures.FIRST_LOAD]).splitlines()[2] == (
        "| Load a cached 16 GB model | 3 GB/s | safetensors 4, InstantTensor did not run "
        "| **0.75** | PCIe 55 |"
    )


def test_a_shorter_time_is_a_speedup():
    rows = {
        "headrace": {"seconds": 0.1},
        "runai": {"seconds": 0.9},
        "safetensors": {"seconds": 0.4},
    }
    table = report.table({"models": {"tables": {"small": rows}}}, [figures.SMALL_TENSORS])
    assert table.endswith("| 100 ms | safetensors 400 | 4.00 |\n")


def test_the_charts_bars_are_as_long_as_their_figures():
    shapes = list(ElementTree.fromstring(report.chart(RESULTS)))
    texts = [it.text for it in shapes if it.text]
    assert " ".join(texts[2:]) == (
        "safetensors 4 Headrace 3 fastsafetensors 2 InstantTensor did not run"
    )
    _, *widths = (float(it.get("width")) for it in shapes if it.tag.endswith("rect"))
    assert [4 * width / widths[0] for width in widths] == pytest.approx([4, 3, 2, 0], abs=0.01)


def test_publishing_replaces_only_the_suites_that_ran_whole_and_at_full_size(tmp_path):
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/performance.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    whole = RESULTS["first-load"]
    unfit = {"files": whole | {"complete": False}, "disk": whole | {"scale": 0.5}}
    (tmp_path / "new.json").write_text(json.dumps(RESULTS | unfit))
    script = tmp_path / "benchmarks/run.py"
    process = Machine().run(sys.executable, script, "--publish", tmp_path / "new.json")
    assert re.findall(r"(\w+) is left as it is", process.stdout) == ["files", "disk"]
    assert results.read(tmp_path / "benchmarks/results.json") == results.read(PUBLISHED) | RESULTS
    assert "| 3 GB/s | safetensors 4," in (tmp_path / "README.md").read_text()
    page = (tmp_path / "docs/performance.md").read_text()
    assert "| first-load | A GPU, 4 CPUs | 9.9 | 2030-01-02 |" in page


def fill(folder, measure, seconds=60):
    """Gives the table that `measure` fills, and whether the suite counts as complete."""
    with Bench(Options(BUILD, folder, folder, "cpu"), seconds) as bench:
        bench.fill_table("table", measure)
    return bench.tables["table"], bench.is_complete


def next_speed(log, name, speeds):
    with log.open("a") as file:
        file.write(name)
    return {"speed": speeds[log.read_text().count(name) - 1], "cpu_seconds": len(speeds)}


def test_jobs_take_turns_and_a_ratio_is_of_the_medians_of_the_fastest(tmp_path):
    speeds = {"a": [1, 9, 3], "b": [2, 1, 8], "c": [1]}

    def measure(bench):
        jobs = [Job(it, partial(next_speed, tmp_path / "log", it, speeds[it]), it) for it in speeds]
        bench.in_turns({job: len(speeds[job.name]) for job in jobs}, alternate=True)
        bench.speedup("met", *jobs, target=">= 1.5")
        bench.speedup("missed", *jobs, target=">= 0.9, <= 1.1")
        assert bench.value(*jobs[1:], key="cpu_seconds") == 3

    table, is_complete = fill(tmp_path, measure)
    assert is_complete
    assert (tmp_path / "log").read_text() == "abcbaab"
    assert table["met"] == {"ratio": 1.5, "target": ">= 1.5", "met": True}
    assert not table["missed"]["met"]


@pytest.mark.parametrize("kind", [Peer, Job])
@pytest.mark.parametrize(
    ("trial", "timeout", "reason"),
    [
        (partial(os._exit, 7), 30, "crashed with exit code 7"),
        (partial(time.sleep, 600), 0.1, "no answer in 0.1 s"),
        (partial(int, "x"), 30, "ValueError"),
    ],
)
def test_a_job_that_fails_takes_no_other_with_it(tmp_path, kind, trial, timeout, reason):
    jobs = {kind("bad", trial, timeout=timeout): 2, Job("good", partial(dict, speed=5)): 2}
    table, is_complete = fill(tmp_path, lambda bench: bench.in_turns(jobs))
    assert reason in table["bad"]["failed"]
    assert (table["good"]["speed"], table["good"]["rounds"]) == (5, 2)
    assert is_complete == (kind is Peer)


def test_a_suite_ends_at_its_time_limit_and_leaves_no_files(tmp_path):
    jobs = {Peer("slow", partial(time.sleep, 600), timeout=600): 1}
    table, is_complete = fill(tmp_path, lambda bench: bench.in_turns(jobs), seconds=0.2)
    assert (table, is_complete) == ({"slow": {"failed": "the suite ran out of time"}}, False)
    assert not list(tmp_path.iterdir())


def run(machine, folder, *arguments, status=0):
    """Gives each suite's entry. The files are in the build folder, which is on a disk."""
    flags = ["--quick", f"--folder={BUILD}", f"--tmpfs={folder}", f"--results={folder}/out.json"]
    process = machine.run(sys.executable, ROOT / "benchmarks/run.py", *flags, *arguments)
    assert process.returncode == status, process.stdout + process.stderr
    assert ElementTree.parse(folder / "out.svg").getroot().tag.endswith("svg")
    return results.read(folder / "out.json")


def speeds_in(table):
    return {name: row["speed"] for name, row in table.items() if "speed" in row}


def test_every_table_of_files_is_measured_and_its_ratios_follow_from_the_speeds(fake, tmp_path):
    suites = run(fake, tmp_path, "files", "disk", "file-memory")
    tables = {name: table for it in suites.values() for name, table in it["tables"].items()}
    speeds = {name: speeds_in(table) for name, table in tables.items()}
    gathers = {f"{who}, {row}" for who in ("headrace", "pread") for row in ("4 KiB", "512 B")}
    for table, rows in {
        "read": {"page cache", "headrace, with a checksum", "CRC-32C alone", "read plus copy"},
        "busy-host": {"headrace"},
        "first-read": {"headrace", "headrace, warm"},
        "gather": {"headrace, whole file", *gathers},
        "write": {"headrace"},
        "cold-read": {"disk", "headrace", "headrace, next load"},
        "cold-gather": {"headrace"},
    }.items():
        assert rows <= set(speeds[table]), table
    assert list(tables["planning"]) == ["1000000 extents"]
    assert list(tables["memory"]) == [f"{n} MiB, {it}" for n in (8, 80) for it in ("cold", "warm")]
    for table, ratio, ours, other in [
        ("read", "read / limit", "headrace", min("PCIe", "page cache", key=speeds["read"].get)),
        ("gather", "4 KiB / whole file", "headrace, 4 KiB", "headrace, whole file"),
        ("gather", "512 B / pread", "headrace, 512 B", "pread, 512 B"),
        ("small-reads", "read / pread plus one copy", "headrace", "pread plus one copy"),
        ("durable-write", "write / disk", "headrace", "disk"),
    ]:
        expected = speeds[table][ours] / speeds[table][other]
        assert tables[table][ratio]["ratio"] == pytest.approx(expected)
    shown = re.search(r"Read a cached file \| (\S+) GB/s", (tmp_path / "out.md").read_text())
    assert float(shown[1]) == pytest.approx(speeds["read"]["headrace"] / 1e9, rel=0.01)


def test_a_run_that_fails_says_so_and_keeps_the_other_suites(no_gpu, tmp_path):
    results.update(tmp_path / "out.json", RESULTS)
    suites = run(no_gpu, tmp_path, "files:write", "--device=cuda:99", status=1)
    assert suites["first-load"] == RESULTS["first-load"]
    assert (
        "the native worker ended" in suites["files"]["tables"]["write"]["the whole table"]["failed"]
    )
    assert not suites["files"]["complete"]


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("file", "there is no suite 'file'"),
        ("files:raed", "files has no table 'raed'"),
        ("builds", "needs --against"),
        ("--against=/", "it lacks python/headrace"),
        ("--scale=2", "at most 1"),
        ("--device=host", "cuda:N or cpu"),
    ],
)
def test_a_wrong_argument_is_named(no_gpu, argument, message):
    process = no_gpu.run(sys.executable, ROOT / "benchmarks/run.py", argument)
    assert process.returncode == 2
    assert message in process.stderr


def test_each_figure_of_the_docs_names_a_table_that_is_measured():
    measured = {f"{name}:{table}" for name, suite in SUITES.items() for table in suite.tables}
    assert measured >= figures.SHOWN_TABLES


def test_the_tables_that_the_docs_show_are_enough_to_publish_a_suite(no_gpu, tmp_path):
    flags = ["--shown", "--device=cpu", "--scale=0.001", f"--folder={BUILD}", f"--tmpfs={tmp_path}"]
    command = [sys.executable, ROOT / "benchmarks/run.py", f"--results={tmp_path}/out.json", *flags]
    assert no_gpu.run(*command, "file-memory", "counters", "disk:durable-write").returncode == 0
    suites = results.read(tmp_path / "out.json")
    assert {name: (list(it["tables"]), it["complete"]) for name, it in suites.items()} == {
        "file-memory": (["memory"], True),
        "disk": (["durable-write"], False),
    }


def test_the_commands_are_measured_without_their_peers(no_gpu, tmp_path):
    tables = run(no_gpu, tmp_path, "tools", "--device=cpu")["tools"]["tables"]
    assert {f"headrace, {it}" for it in ("read", "write", "randread")} <= set(
        speeds_in(tables["fio"])
    )
    cases = ("read, 1 thread", "write", "random 4K", "read")
    assert {f"headrace, -x 1 {case}" for case in cases} <= set(speeds_in(tables["gdsio"]))


def test_the_fixed_costs_are_measured(fake, tmp_path):
    for name in ("torch", "cupy"):  # The fake driver runs none of their kernels.
        (tmp_path / f"{name}.py").write_text("raise ImportError('hidden')")
    machine = fake.having(PYTHONPATH=str(tmp_path), HEADRACE_KERNEL_CACHE=str(tmp_path))
    suites = run(machine, tmp_path, "launch", "counters", "import")
    row = suites["launch"]["tables"]["launch"]["headrace, hr.Array"]
    assert row["call_seconds"] == pytest.approx(row["seconds"] / 9)
    assert list(suites["counters"]["tables"]["counters"]) == ["counting / a read of 1048576 bytes"]
    table = suites["import"]["tables"]["import-time"]
    assert table["import / 50 ms"]["ratio"] == pytest.approx(table["headrace"]["seconds"] / 0.05)


def test_a_kernel_that_gives_wrong_values_is_caught():
    with pytest.raises(ValueError, match="a kernel gave wrong values"):
        overhead.time_launches(lambda: None, lambda: [0.0], [2.0], 1)
