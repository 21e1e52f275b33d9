"""The suites that use PyTorch, on the host and at a tiny scale. No speed is demanded."""

import importlib
import json
import math
import operator
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from original_kvikio import environment_with_kvikio

import headrace as hr

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
BUILD = Path(hr.__file__).parents[2]
SCALE = 0.0001
SUITES = [
    *("transfers", "builds", "models", "tmpfs-models", "cold-models", "model-memory", "replicas"),
    *("safetensors", "kvikio", "transformers", "checkpoints", "matmul", "chunks", "ranks"),
    *("pytorch", "convert", "compressed", "host-codec", "libraries:transformers"),
    *("patched", "copies", "vllm-rank", "sharded", "offload"),
    *("batches", "cold-batches", "chunked-arrays", "first-load:all-cpus"),
]

# Each of these hides the peer of its name.
BROKEN_PEERS = {
    "fastsafetensors": "import os; os._exit(7)",
    "zipnn": "raise ImportError('no such library')",
    "instanttensor": "raise ImportError('no such library')",
    "runai_model_streamer": """
import contextlib, safetensors.torch

class SafetensorsStreamer(contextlib.nullcontext):
    def __enter__(self):
        return self

    def stream_files(self, files, **options):
        self.files = files

    def get_tensors(self):
        for file in self.files:
            yield from ((name, -t) for name, t in safetensors.torch.load_file(file).items())
""",
}

pytestmark = pytest.mark.slow


def run(folder, *arguments, environment=os.environ):
    """Gives the finished process, and each suite's tables."""
    command = [sys.executable, BENCHMARKS / "run.py", *arguments, "--quick", "--device=cpu"]
    command += [f"--folder={folder}", f"--tmpfs={folder}", f"--results={folder}/out.json"]
    environment = environment | {"HEADRACE_BUILD": str(BUILD), "OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (folder / "out.json").exists(), process.stderr
    suites = json.loads((folder / "out.json").read_text())
    return process, {name: suite["tables"] for name, suite in suites.items()}


def hub_cache(folder):
    """An offline cache, in which the public models have a matrix of one row, and a mask."""
    models = {"HuggingFaceTB--SmolLM2-135M-Instruct": torch.bfloat16}
    for name, dtype in (models | {"distilbert--distilgpt2": torch.float32}).items():
        snapshot = folder / f"models--{name}/snapshots/{'0' * 40}"
        snapshot.mkdir(parents=True)
        (folder / f"models--{name}/refs").mkdir()
        (folder / f"models--{name}/refs/main").write_text(snapshot.name)
        tensors = {"weight": torch.randn(1, 1 << 18).to(dtype), "mask": torch.ones(1, 1, 64, 64)}
        safetensors.torch.save_file(tensors, snapshot / "model.safetensors")
    return {"HF_HUB_CACHE": str(folder), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One run has all the suites, so that they share one import of PyTorch."""
    folder = tmp_path_factory.mktemp("benchmarks")
    for name, source in BROKEN_PEERS.items():
        (folder / f"{name}.py").write_text(source)
    environment = environment_with_kvikio(folder) | hub_cache(folder / "hub")
    environment["PYTHONPATH"] = f"{folder}{os.pathsep}{environment['PYTHONPATH']}"
    process, suites = run(folder, *SUITES, f"--against={BUILD}", environment=environment)
    assert process.returncode == 0, process.stdout + process.stderr
    return suites


def model_bytes(layers, embeddings):
    """The size of Llama 3 8B's tensors in bfloat16, each with its first axis scaled."""
    width, heads, hidden, words = (math.ceil(n * SCALE) for n in (4096, 1024, 14336, 128256))
    layer = 2 * width + 4096 * 2 * (width + heads + hidden) + 14336 * width
    return 2 * (layers * layer + embeddings * words * 4096)


def sizes(table):
    """The bytes that each contender moved, for those that did not fail."""
    return {name: row["bytes"] for name, row in table.items() if "speed" in row}


def ratios(table):
    return {name: row["ratio"] for name, row in table.items() if "ratio" in row}


def assert_ratios(table, expected):
    """The table has just these ratios, and each verdict follows from its ratio and its target."""
    assert ratios(table) == pytest.approx(expected)
    for row in table.values():
        if "target" in row:
            sign, bound = row["target"].split()
            holds = {">=": operator.ge, "<=": operator.le}[sign]
            assert row["met"] == holds(row["ratio"], float(bound))


def speedup(table, ours, *rivals):
    """How many times as fast as the fastest rival, from the bytes and the times."""
    own, *others = (table[name]["bytes"] / table[name]["seconds"] for name in (ours, *rivals))
    return own / max(others)


def growth(table, larger, smaller, key):
    """At this scale, memory may not grow at all, and then there is no ratio."""
    above, below = table[larger][key], table[smaller][key]
    return above / below if above and below else None


SAFETENSORS = ("safetensors mmap", "safetensors pread")


def check_whole_model(table, more_rows=(), more_ratios=()):
    moved = sizes(table)
    assert 0 < moved.pop("headrace raw read") - model_bytes(32, 2) < 64 << 10  # Its headers.
    rows = ["headrace", "headrace, iterating", *SAFETENSORS, *more_rows]
    assert moved == dict.fromkeys(rows, model_bytes(32, 2))
    # The fastest setting of the sweep runs again, so in the end it need not be the fastest.
    (best,) = (name for name in SAFETENSORS if table[name]["rounds"] == 2)
    expected = dict(more_ratios) | {"load / PCIe": None}
    for form, ours in (("load", "headrace"), ("iter_tensors", "headrace, iterating")):
        expected[f"{form} / raw read"] = speedup(table, ours, "headrace raw read")
        expected[f"{form} / safetensors"] = speedup(table, ours, best)
        expected[f"{form} / InstantTensor"] = None
        expected[f"{form} / best peer"] = speedup(table, ours, best)
    assert_ratios(table, expected)


def test_cached_models_are_compared_with_the_best_setting_of_each_peer(results):
    cached, small = results["models"]["cached"], results["models"]["small"]
    plain, widened = "headrace verify=False", "headrace dtype=float32"
    costs = {"time with checksums / without": speedup(cached, plain, "headrace")}
    costs["time as float32 / as stored"] = speedup(cached, "headrace", widened)
    check_whole_model(cached, [plain, widened], costs)
    check_whole_model(results["tmpfs-models"]["tmpfs"])

    assert sizes(small) == dict.fromkeys(["headrace", *SAFETENSORS], 20 * 16384)
    (ratio,) = ratios(small).values()
    assert ratio in [pytest.approx(speedup(small, "headrace", name)) for name in SAFETENSORS]


def test_a_first_load_is_compared_with_the_best_setting_of_any_peer(results):
    table = results["first-load"]["all-cpus"]
    ours = {"plain": "headrace", "compressed": "headrace, compressed"}
    assert sizes(table) == dict.fromkeys([*ours.values(), *SAFETENSORS], model_bytes(32, 2))
    expected = {f"{it} / best peer": speedup(table, ours[it], *SAFETENSORS) for it in ours}
    assert_ratios(table, expected)


def test_a_peer_that_crashes_is_missing_or_loads_wrong_bytes_is_reported(results):
    table = results["models"]["cached"]
    reasons = {"fastsafetensors": "exit code 7", "instanttensor": "no such", "runai": "wrong bytes"}
    for peer, reason in reasons.items():
        failures = [row["failed"] for name, row in table.items() if name.startswith(peer)]
        assert [reason in failure for failure in failures] == [True, True], failures


def test_the_cost_per_tensor_is_compared_for_many_and_few(results):
    table = results["model-memory"]["counts"]
    few, many = "headrace, 22 tensors", "headrace, 220 tensors"
    assert sizes(table) == {few: 22 * 1024, many: 220 * 1024}
    memory = growth(table, many, few, "host_bytes")
    expected = {"time per tensor, many / few": speedup(table, few, many)}
    assert_ratios(table, expected | {"host memory per tensor, many / few": memory and memory / 10})


def test_saves_and_cold_loads_are_compared_with_the_disk(results):
    disk, cold = results["cold-models"]["disk"], results["cold-models"]["cold"]
    assert sizes(disk)["headrace save"] == sizes(disk)["headrace"] == model_bytes(7, 1)
    expected = {"save / disk": speedup(disk, "headrace save", "disk, writing")}
    assert_ratios(disk, expected | {"cold load / disk": speedup(disk, "headrace", "disk, reading")})
    assert sizes(cold) == dict.fromkeys(["headrace", *SAFETENSORS], model_bytes(7, 1))


def test_mid_size_reads_cover_the_file_one_and_two_at_a_time(results):
    table = results["transfers"]["mid-size"]
    rows = [f"{mib} MiB, {count} in flight" for mib in (16, 32, 64) for count in (1, 2)]
    assert sizes(table) == dict.fromkeys(rows, 1 << 20)
    assert_ratios(table, {f"{row} / PCIe": None for row in rows})


def test_a_patched_move_is_compared_with_pytorchs_own(results):
    ours, theirs = "module.to, patched", "module.to"
    for name in ("from-heap", "from-file", "to-host"):
        table = results["copies"][name]
        assert sizes(table) == dict.fromkeys([ours, theirs], model_bytes(16, 1))
        freed = table[theirs]["freed_seconds"] / table[ours]["freed_seconds"]
        expected = {
            "patched / PCIe": None,
            "patched / unpatched": speedup(table, ours, theirs),
            "the same, until the old tensors are freed": freed,
        }
        assert_ratios(table, expected)
    for name, call, layers in (("state", "load_state_dict", 16), ("cast", theirs, 4)):
        table, rows = results["copies"][name], [f"{call}, patched", call]
        assert sizes(table) == dict.fromkeys(rows, model_bytes(layers, 1))
        assert_ratios(table, {"patched / unpatched": speedup(table, *rows)})
    assert list(sizes(results["copies"]["buffers"]).values()) == [model_bytes(16, 1)] * 2


def test_two_builds_are_compared_by_their_times(results):
    moved = dict.fromkeys(("model", "cast", "save"), model_bytes(7, 1))
    moved |= {"read": 1 << 20, "gather": 1 << 20, "small": 20 * 16384}
    for name, size in moved.items():
        table = results["builds"][name]
        assert sizes(table) == {"this build": size, "the other build": size}
        slowdown = speedup(table, "the other build", "this build")
        assert_ratios(table, {"time, this / the other": slowdown})
        assert table["time, this / the other"]["target"] == "<= 1.04"


def test_the_other_build_is_the_one_that_runs_and_its_bytes_are_checked(tmp_path):
    (tmp_path / "python/headrace").mkdir(parents=True)
    (tmp_path / "python/headrace/__init__.py").write_text("""
import contextlib
class File(contextlib.nullcontext):
    def __enter__(self): return self
    def read(self, *_): pass
""")
    process, suites = run(tmp_path, "builds:read", f"--against={tmp_path}")
    table = suites["builds"]["read"]
    assert process.returncode == 1
    assert list(sizes(table)) == ["this build"]
    assert "wrong bytes" in table["the other build"]["failed"]


def test_the_pause_of_a_checkpoint_is_compared_with_pytorchs(results):
    table, size = results["checkpoints"]["pause"], model_bytes(16, 1)
    ours, theirs, limit = "headrace save_async", "torch async_save", "PCIe, to the host"
    savers = [ours, f"{ours}, the first", theirs, f"{theirs}, the first", "torch.save"]
    assert sizes(table) == dict.fromkeys(savers, size) | {limit: 4 * size}
    assert_ratios(table, {"pause / the bytes over PCIe": speedup(table, limit, ours)})


def test_the_back_end_for_sharded_checkpoints_is_compared_with_pytorchs(results):
    tables, saves = results["sharded"], ["torch save, 8 threads", "torch save, 16 threads"]
    rows = ["headrace save", "hr.save, one file", "hr.save, 16 files", *saves]
    rows += ["headrace load", "torch load", "headrace load, PyTorch's files"]
    assert sizes(tables["tmpfs"]) == dict.fromkeys(rows, model_bytes(16, 1))
    for table, name, jobs in [
        ("tmpfs", "save / torch at its best", ["headrace save", *saves]),
        ("pause", "pause / the bytes over PCIe", ["PCIe, to the host", "headrace async_save"]),
        ("disk", "save / disk", ["headrace save", "disk, writing"]),
    ]:
        assert tables[table][name]["ratio"] == pytest.approx(speedup(tables[table], *jobs))


def test_a_pt_file_is_compared_with_safetensors_and_torch_load(results):
    table, ours, same = results["pytorch"]["cached"], "headrace, .pt", "headrace, safetensors"
    peers = ["torch.load", "torch.load, mmap then copies"]
    assert sizes(table) == dict.fromkeys([ours, same, *peers], model_bytes(16, 1))
    expected = {
        ".pt / safetensors": speedup(table, ours, same),
        ".pt / torch.load at its best": min(speedup(table, ours, peer) for peer in peers),
    }
    assert_ratios(table, expected)


def test_programs_under_headrace_run_are_compared_with_plain_python(results):
    table, ours = results["patched"]["torch-load"], "torch.load, headrace run"
    assert sizes(table).keys() == {ours, "torch.load"}
    assert_ratios(table, {"headrace run / python": speedup(table, ours, "torch.load")})
    table, work = results["patched"]["no-load"], "import PyTorch and train"
    seconds = {name: row.get("seconds") for name, row in table.items()}
    expected = {
        "later start / 50 ms": (seconds["start, headrace run"] - seconds["start"]) / 0.05,
        "time under headrace run / python": seconds[f"{work}, headrace run"] / seconds[work],
    }
    assert_ratios(table, expected)


def test_a_compressed_model_is_compared_with_the_plain_one(results):
    tables, rows = results["compressed"], ("headrace, compressed", "headrace, plain")
    for table in (tables["cached"], tables["few-cpus"]):
        assert sizes(table) == dict.fromkeys(rows, model_bytes(32, 2))
    expected = {"compressed / PCIe": None, "compressed / best peer": None}
    expected["compressed / plain"] = speedup(tables["cached"], *rows)
    assert_ratios(tables["cached"], expected)
    table = tables["few-cpus"]
    assert_ratios(table, {"on 4 CPUs, compressed / plain": speedup(table, *rows)})

    table, expected = tables["disk"], {}
    for work in ("save", "cold"):
        rows = (f"{work}, compressed", f"{work}, plain")
        assert [sizes(table)[row] for row in rows] == [model_bytes(7, 1)] * 2
        expected[f"{work}, compressed / plain"] = speedup(table, *rows)
    assert_ratios(table, expected)


def test_the_ratios_are_those_of_the_weights_entropy(results):
    """A normal number has about 2.55 bits in its exponent, and nearly none to spare elsewhere."""
    table = results["host-codec"]["ratios"]
    for kind, size in (("bfloat16", 2), ("float32", 4), ("float8", 1)):
        assert table[f"{kind}, headrace"]["bytes"] == size << 18
        expected = 8 * size / (8 * size - (4 if size == 1 else 8) + 2.55)
        assert ratios(table)[f"{kind}, plain / stored"] == pytest.approx(expected, rel=0.03)
    assert 1 < ratios(table)["noise, stored / plain"] < 1.005

    row = results["host-codec"]["one-core"]["headrace"]
    assert row["bytes"] == 1 << 20
    assert row["compression_ratio"] == pytest.approx(16 / 10.55, rel=0.03)


def test_replicas_from_one_read_are_compared_with_a_load_for_each(results):
    table, expected = results["replicas"]["replicas"], {}
    for place, copies in (("every GPU", 1), ("the device twice", 2), ("with the host", 2)):
        rows = [f"{place}, {way}" for way in ("one read", "a load for each")]
        assert [sizes(table)[row] for row in rows] == [copies * model_bytes(7, 1)] * 2
        expected[f"{place}, one read / a load for each"] = speedup(table, *rows)
    assert_ratios(table, expected)


def test_the_kvikio_drop_in_is_compared_with_the_original(results):
    table, ours, own = results["kvikio"]["cufile-read"], "headrace.kvikio", "headrace File.read"
    originals = ["kvikio threads=1", "kvikio threads=16"]
    assert sizes(table) == dict.fromkeys([ours, own, *originals], table[own]["bytes"])
    assert 0 < table[own]["bytes"] - model_bytes(7, 1) < 16 << 10  # The file has a header.
    expected = {"drop-in / File.read": speedup(table, ours, own)}
    assert_ratios(table, expected | {"drop-in / original": speedup(table, ours, *originals)})


def test_the_safetensors_drop_in_is_compared_with_the_original(results):
    tables, rows = results["safetensors"], ("headrace.safetensors", "safetensors")
    for work in ("load-file", "get-tensor", "save-file", "read-on-cpu"):
        assert sizes(tables[work]) == dict.fromkeys(rows, model_bytes(7, 1))
        assert_ratios(tables[work], {"drop-in / original": speedup(tables[work], *rows)})


def test_from_pretrained_is_compared_with_the_best_way_of_transformers(results):
    table = results["transformers"]["from-pretrained"]
    ways = {f"transformers, {way}" for way in ("device_map", "device_map, one thread")}
    ways = ways if importlib.util.find_spec("accelerate") else set()
    ways.add("transformers, then .to(device)")
    assert sizes(table) == dict.fromkeys(["headrace", *ways], table["headrace"]["bytes"])
    # The model has one layer, 512 wide with 12 hidden units, and 103 words.
    weights = 2 * 512 * (2 * 103 + 2 * 512 + 2 * 128 + 3 * 12 + 3)
    assert 0 < table["headrace"]["bytes"] - weights < 4096  # The file has a header.
    best = speedup(table, "headrace", *ways)
    assert_ratios(table, {"drop-in / original at its best": best})


def test_a_patched_library_is_compared_with_itself(results):
    table, ways = results["libraries"]["transformers"], ("device_map", "then .to(device)")
    rows = [*ways, *(f"{way}, patched" for way in ways)]
    assert sizes(table) == dict.fromkeys(rows, table["device_map"]["bytes"])
    expected = {f"{it}, patched / unpatched": speedup(table, f"{it}, patched", it) for it in ways}
    assert_ratios(table, expected)


def test_a_streamed_model_is_compared_with_the_peers_offloading(results):
    table = results["offload"]["cached"]
    assert not [name for name, row in table.items() if "failed" in row]
    assert set(sizes(table).values()) == {table["resident: tokens=1"]["bytes"]}
    ours, peers = "headrace: tokens=1", ("diffusers from files", "accelerate from files")
    for peer in peers:
        ratio = speedup(table, ours, f"{peer}: tokens=1")
        assert ratios(table)[f"tokens=1: headrace / {peer}"] == pytest.approx(ratio)
    assert table[ours]["streamed_bytes"] > 0

    table = results["offload"]["uncached"]
    row = table["headrace, uncached: tokens=1"]
    share = row["streamed_bytes"] / row["seconds"] / table["the disk"]["speed"]
    assert_ratios(table, {"streamed bytes / the disk": share})


def test_a_rank_of_vllm_moves_only_its_own_bytes(results):
    table, peer = results["vllm-rank"]["first-load"], "narrow and copy, threads=1"
    matrices = 2 * 1344 * 64 + 32 * 64 * (2 * 64 + 2 * 16 + 3 * 192)
    own = 2 * (matrices // 8 + 65 * 64)
    assert sizes(table) == dict.fromkeys(["headrace", peer, "headrace, compressed"], own)
    expected = {
        "bytes moved / the rank's own": 1,
        "headrace / narrow and copy": speedup(table, "headrace", peer),
        "compressed: bytes moved / own": table["headrace, compressed"]["moved_bytes"] / own,
    }
    assert_ratios(table, expected)


def test_chunks_are_compared_with_their_read_and_their_kernel_alone(results):
    table, chunk = results["chunks"]["overlap"], 7 * 4096
    rows = ("File.read of all", "chunks alone", "kernel alone", "chunks with the kernel")
    assert [sizes(table)[row] for row in rows] == [60 * chunk] * 4
    whole, read, kernel, both = (table[row]["seconds"] for row in rows)
    expected = {"kernel / read": kernel / read, "both / the longer alone": both / max(read, kernel)}
    expected["both / the longer of File.read and the kernel"] = both / max(whole, kernel)
    assert_ratios(table, expected)

    table = results["chunks"]["memory"]
    small, large = "6 chunks to a Writer", "60 chunks to a Writer"
    assert sizes(table) == {small: 6 * chunk, large: 60 * chunk}
    expected = {"host memory, 10x / 1x": growth(table, large, small, "host_bytes")}
    assert_ratios(table, expected | {"GPU memory, 10x / 1x": None})


def test_batches_are_compared_with_a_data_loader_and_with_smaller_inputs(results):
    tables, peer = results["batches"], "DataLoader, workers=1"
    for name, epoch in (("images", 4 * 147 * 1024), ("tokens", 64 * 2050)):
        table = tables[name]
        assert sizes(table) == {"headrace": 3 * epoch, peer: epoch}
        assert ratios(table)["batches / DataLoader"] == pytest.approx(
            speedup(table, "headrace", peer)
        )
    table = tables["growth"]
    assert sizes(table)["1x"] == sizes(table)["10x the files"] == 10 * 64 * 2050
    assert ratios(table)["time, 10x the files / 1x"] == pytest.approx(
        growth(table, "10x the files", "1x", "call_seconds")
    )
    assert sizes(results["cold-batches"]["cold-images"] | {"fio jobs=1 depth=4": {}}) == {
        "headrace": 2 * 147 * 1024
    }


def test_chunked_arrays_are_compared_with_their_own_libraries(results):
    tables = results["chunked-arrays"]
    assert sizes(tables["zarr"])["headrace"] == 1 << 20
    assert sizes(tables["hdf5"]) == {"headrace": 1 << 20, "h5py": 1 << 20}
    expected = {"read / h5py and a copy": speedup(tables["hdf5"], "headrace", "h5py")}
    assert_ratios(tables["hdf5"], expected)


def test_matmul_is_compared_with_resident_data_and_a_raw_read(results):
    tables = results["matmul"]
    table, ours, resident = tables["square"], "headrace", "cuBLAS, resident"
    factors = 2 * 4 * 128**2
    assert sizes(table) == dict.fromkeys([ours, resident, "headrace, the first call"], factors)
    assert table[ours]["operations_per_second"] == pytest.approx(
        2 * 128**3 / table[ours]["seconds"]
    )
    assert_ratios(table, {"headrace / resident": speedup(table, ours, resident)})
    assert sizes(tables["file"]) == {"headrace, into a durable file": factors}

    table, rows = tables["vector"], ("headrace", "headrace raw read")
    assert sizes(table) == {rows[0]: 4 * 241 * 256, rows[1]: 4 * 240 * 256}
    assert_ratios(table, {"matmul / raw read": speedup(table, *rows)})

    table, expected = tables["memory"], {}
    for kind, columns in (("vector", 1), ("matrix", 4)):
        small, large = (name for name in sizes(table) if name.endswith(kind))
        assert [sizes(table)[it] for it in (small, large)] == [
            1024 * (n + columns) for n in (24, 240)
        ]
        expected[f"host memory by a {kind}, 10x / 1x"] = growth(table, large, small, "host_bytes")
        expected[f"GPU memory by a {kind}, 10x / 1x"] = None
    assert_ratios(table, expected)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_that_load_together_read_each_byte_once(results, ranks):
    found = ratios(results["ranks"]["shared-load"])
    assert 1 <= found[f"{ranks} ranks, sent to a rank / its slices"] <= 1.1
    together = found[f"{ranks} ranks, read together / the model"]
    if together is None:
        pytest.skip("the kernel counts no reads of this folder")
    assert 0.99 <= together <= 1.05
    assert found[f"{ranks} ranks, read apart / the model"] >= 0.99 * ranks


def test_a_load_from_s3_is_compared_with_boto3_a_delay_and_a_compressed_model(benchmark, tmp_path):
    if benchmark("harness.seaweed").find_program() is None:
        pytest.skip("there is no SeaweedFS: `scripts/setup test` installs it")
    process, suites = run(tmp_path, "s3", "s3-models")
    assert process.returncode == 0, process.stdout + process.stderr
    tables = suites["s3"]
    table = tables["download"]
    boto3 = [name for name in table if name.startswith("boto3")]
    assert len(boto3) == 3
    assert sizes(table) == dict.fromkeys(["headrace", *boto3], table["headrace"]["bytes"])
    assert 0 < table["headrace"]["bytes"] - 2_000_000 < 8192  # The file has a header.
    expected = {"headrace / boto3": speedup(table, "headrace", *boto3), "headrace / Run:ai": None}
    assert_ratios(table, expected)

    table = tables["requests"]
    many, few = (table[f"{count} tensors"]["requests"] for count in (20_000, 20))
    assert 2 <= many <= 10
    assert_ratios(table, {"many tensors / few": many / few})

    table, late = suites["s3-models"]["delay"], "30 ms later"
    assert table[late]["seconds"] >= 0.06  # The header and the tensors are two round trips.
    expected = {"delayed / not": speedup(table, late, "direct", "relayed")}
    assert_ratios(table, expected | {"delayed / relayed": speedup(table, late, "relayed")})

    table, rows = suites["s3-models"]["compressed"], ("compressed", "plain")
    assert sizes(table) == dict.fromkeys(rows, model_bytes(2, 1))
    assert_ratios(table, {"compressed / plain": speedup(table, *rows)})


@pytest.fixture
def benchmark(monkeypatch):
    """Imports a module of the benchmarks into this process."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def damage(path):
    """Inverts the last byte, which holds the sign of the file's last number."""
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 0xFF
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    ("module", "trial"),
    [
        ("model_trials", lambda it, model: it.load(it.HEADRACE, model, "cpu")),
        ("model_trials", lambda it, model: it.load(it.HEADRACE, model, "cpu", iterate=True)),
        ("model_trials", lambda it, model: it.raw_read(model, "cpu")),
        ("drop_ins", lambda it, model: it.time_cufile_read("headrace.kvikio", model, "cpu")),
        ("model_trials", lambda it, model: it.load_replicas(model, "cpu", ["cpu"] * 2, True)),
        ("drop_ins", lambda it, model: it.time_load_file(it.DROP_IN, model, "cpu")),
        ("drop_ins", lambda it, model: it.time_get_tensor(it.DROP_IN, model, "cpu")),
        ("drop_ins", lambda it, model: it.time_read_on_cpu(it.DROP_IN, model, "cpu")),
    ],
)
def test_a_load_with_one_wrong_byte_is_caught(benchmark, folder, module, trial):
    model = benchmark("harness.synthetic").transformer(folder, 1, 0, SCALE)
    benchmark("suites.drop_ins").create_file(model, "cpu")
    assert trial(benchmark(f"suites.{module}"), model)["bytes"] >= model_bytes(1, 0)
    damage(model.files[0])
    with pytest.raises(ValueError, match="wrong bytes"):
        trial(benchmark(f"suites.{module}"), model)


def test_a_checkpoint_that_sees_the_next_step_is_caught(benchmark, folder, monkeypatch):
    model, save = (
        benchmark("harness.synthetic").transformer(folder / "model", 1, 0, SCALE),
        hr.save_async,
    )

    def save_zeros(tensors, path):
        return save({name: torch.zeros_like(it) for name, it in tensors.items()}, path)

    monkeypatch.setattr(hr, "save_async", save_zeros)
    with pytest.raises(ValueError, match="wrong bytes"):
        benchmark("suites.checkpoints").headrace_pause(model, "cpu")


def test_a_chunk_with_one_wrong_byte_is_caught(benchmark, folder):
    chunks = benchmark("suites.chunks")
    data = chunks.Input(folder / "input.npy", 3, 2, "cpu")
    chunks.create(data)
    assert chunks.stream(data, 1)["bytes"] == 3 * 2 * 4096
    damage(data.path)
    for trial in (lambda: chunks.stream(data, 1), lambda: chunks.whole_read(data)):
        with pytest.raises(ValueError, match="wrong bytes"):
            trial()


def test_a_matmul_of_one_wrong_number_is_caught(benchmark, folder):
    trials = benchmark("suites.matmul_trials")
    a, b = (trials.Matrix(folder / f"{seed}.npy", (8, 8), seed) for seed in (1, 2))
    for matrix in (a, b):
        np.save(matrix.path, matrix.values("cpu").numpy())
    assert trials.into_array(trials.Matmul(a, b, "cpu"))["bytes"] == 2 * 4 * 64
    damage(a.path)
    with pytest.raises(ValueError, match="wrong values"):
        trials.into_array(trials.Matmul(a, b, "cpu"))


def test_a_file_with_one_wrong_byte_is_caught(benchmark, folder):
    transfers = benchmark("suites.transfers")
    data = transfers.RandomFile(folder / "random.bin", 8 * 4096, "cpu")
    transfers.create(data)
    damage(data.path)
    for in_flight in (1, 2):
        with pytest.raises(ValueError, match="wrong bytes"):
            transfers.read_in_parts(data, 4096, in_flight)
    with pytest.raises(ValueError, match="wrong bytes"):
        transfers.gather_rows(data)
