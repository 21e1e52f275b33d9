"""The benchmarks of benchmarks/models, on the host and at a tiny scale. No speed is demanded."""

import importlib
import json
import math
import operator
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from original_kvikio import environment_with_kvikio

import headrace as hr

BENCHMARKS = Path(__file__).parents[2] / "benchmarks/models"
SCALE = 0.0001

# Each of these hides the peer of its name.
BROKEN_PEERS = {
    "fastsafetensors": "import os; os._exit(7)",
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


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a benchmark and gives its tables, in which each speed follows from its time."""
    libraries = tmp_path_factory.mktemp("libraries")
    for name, source in BROKEN_PEERS.items():
        (libraries / f"{name}.py").write_text(source)
    environment = environment_with_kvikio(libraries) | {"OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = f"{libraries}{os.pathsep}{environment['PYTHONPATH']}"
    log = libraries / "log"

    def run_script(script, *flags, scale=SCALE):
        folder = tmp_path_factory.mktemp("benchmark")
        flags = [flag.replace("FOLDER", str(folder)) for flag in flags]
        flags += ["--device=cpu", f"--scale={scale}", f"--folder={folder}", f"--json={folder}/out"]
        log.write_text("")
        print(json.dumps([str(BENCHMARKS / script), *flags]), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", log.read_text()
        tables = json.loads((folder / "out").read_text())
        for row in (row for table in tables.values() for row in table.values() if "speed" in row):
            assert row["speed"] == pytest.approx(row["bytes"] / row["seconds"])
        return tables

    command = [sys.executable, Path(__file__).with_name("script_server.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("a") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, **pipes) as server,
    ):
        yield run_script
        server.send_signal(signal.SIGTERM)  # PyTorch takes long to end by itself.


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
    (best,) = (name for name in SAFETENSORS if table[name]["rounds"] == 3)
    expected = dict(more_ratios)
    for form, ours in (("load", "headrace"), ("iter_tensors", "headrace, iterating")):
        expected[f"{form} / raw read"] = speedup(table, ours, "headrace raw read")
        expected[f"{form} / safetensors"] = speedup(table, ours, best)
        expected[f"{form} / best peer"] = speedup(table, ours, best)
    assert_ratios(table, expected)


def test_loads_and_saves_are_compared_and_a_broken_peer_is_reported(run):
    tables = run("run.py", "--tmpfs=FOLDER")
    warm, small, counts, disk = (tables[name] for name in ("warm", "small", "counts", "disk"))
    plain, widened = "headrace verify=False", "headrace dtype=float32"
    costs = {"time with checksums / without": speedup(warm, plain, "headrace")}
    costs["time as float32 / as stored"] = speedup(warm, "headrace", widened)
    check_whole_model(warm, [plain, widened], costs)
    if set(SAFETENSORS) <= set(tables["tmpfs"]):  # A setting that was slow and lost is dropped.
        check_whole_model(tables["tmpfs"])
    assert sizes(tables["tmpfs"])["headrace"] == model_bytes(32, 2)

    assert sizes(small) == dict.fromkeys(["headrace", *SAFETENSORS], 20 * 16384)
    (ratio,) = ratios(small).values()
    assert ratio in [pytest.approx(speedup(small, "headrace", name)) for name in SAFETENSORS]

    few, many = "headrace, 22 tensors", "headrace, 220 tensors"
    assert sizes(counts) == {few: 22 * 1024, many: 220 * 1024}
    memory = growth(counts, many, few, "host_bytes")
    expected = {"time per tensor, many / few": speedup(counts, few, many)}
    assert_ratios(counts, expected | {"host memory per tensor, many / few": memory and memory / 10})

    assert sizes(disk)["headrace save"] == sizes(disk)["headrace"] == model_bytes(7, 1)
    expected = {"save / disk": speedup(disk, "headrace save", "disk, writing")}
    assert_ratios(disk, expected | {"cold load / disk": speedup(disk, "headrace", "disk, reading")})
    cold = dict.fromkeys(["headrace", *SAFETENSORS], model_bytes(7, 1))
    assert sizes(tables["cold-peers"]) == cold

    reasons = {"fastsafetensors": "exit code 7", "instanttensor": "no such", "runai": "wrong bytes"}
    for peer, reason in reasons.items():
        failures = [row["failed"] for name, row in warm.items() if name.startswith(peer)]
        assert [reason in failure for failure in failures] == [True, True], failures


def test_the_pause_of_a_checkpoint_is_compared_with_pytorchs(run):
    table, size = run("run_checkpoints.py")["repeated"], model_bytes(16, 1)
    ours, link = "headrace save_async", "the link, to the host"
    savers = [ours, "torch.save", "torch.distributed.checkpoint.async_save"]
    assert sizes(table) == dict.fromkeys(savers, size) | {link: 4 * size}
    assert_ratios(table, {"pause / bytes over the link": speedup(table, link, ours)})


def test_replicas_from_one_read_are_compared_with_a_load_for_each(run):
    tables, rows = run("run_replicas.py"), ("one read", "a load for each")
    for name, copies in (("every GPU", 1), ("the device twice", 2), ("the device and the host", 2)):
        assert sizes(tables[name]) == dict.fromkeys(rows, copies * model_bytes(7, 1))
        assert_ratios(tables[name], {"one read / a load for each": speedup(tables[name], *rows)})


def test_the_kvikio_drop_in_is_compared_with_the_original(run):
    table = run("run_kvikio.py")["warm"]
    ours, own = "headrace CuFile.read", "headrace File.read"
    originals = ["kvikio, num_threads=1", "kvikio, num_threads=16"]
    assert sizes(table) == dict.fromkeys([ours, own, *originals], table[own]["bytes"])
    assert 0 < table[own]["bytes"] - model_bytes(7, 1) < 16 << 10  # The file has a header.
    expected = {"CuFile.read / File.read": speedup(table, ours, own)}
    assert_ratios(table, expected | {"CuFile.read / kvikio": speedup(table, ours, *originals)})


def test_the_safetensors_drop_in_is_compared_with_the_original(run):
    tables, rows = run("run_safetensors.py", "--rounds=1"), ("headrace.safetensors", "safetensors")
    for work in ("load_file", "get_tensor", "save_file", "read_on_cpu"):
        assert sizes(tables[work]) == dict.fromkeys(rows, model_bytes(7, 1))
        assert_ratios(tables[work], {"drop-in / original": speedup(tables[work], *rows)})


def test_from_pretrained_is_compared_with_the_best_way_of_transformers(run):
    table = run("run_transformers.py")["from_pretrained"]
    ways = {f"transformers, {way}" for way in ("device_map", "device_map, one thread")}
    ways = ways if importlib.util.find_spec("accelerate") else set()
    ways.add("transformers, then .to(device)")
    assert sizes(table) == dict.fromkeys(["headrace", *ways], table["headrace"]["bytes"])
    # The model has one layer, 512 wide with 12 hidden units, and 103 words.
    weights = 2 * 512 * (2 * 103 + 2 * 512 + 2 * 128 + 3 * 12 + 3)
    assert 0 < table["headrace"]["bytes"] - weights < 4096  # The file has a header.
    best = speedup(table, "headrace", *ways)
    assert_ratios(table, {"headrace / transformers at its best": best})


def test_chunks_are_compared_with_their_read_and_their_kernel_alone(run):
    tables, chunk = run("run_chunks.py"), 7 * 4096
    table = tables["overlap"]
    names = ("File.read of all", "chunks, one pass", "kernel alone", "chunks with the kernel")
    rows = [f"headrace {name}" for name in names]
    assert sizes(table) == dict.fromkeys(rows, 60 * chunk)
    whole, read, kernel, both = (table[row]["seconds"] for row in rows)
    expected = {"kernel / read": kernel / read, "both / the longer alone": both / max(read, kernel)}
    expected["both / the longer of File.read and the kernel"] = both / max(whole, kernel)
    assert_ratios(table, expected)

    table = tables["memory"]
    small, large = (f"headrace chunks to a Writer, {it}" for it in ("small", "ten times larger"))
    assert sizes(table) == {small: 6 * chunk, large: 60 * chunk}
    expected = {"host memory, larger / small": growth(table, large, small, "host_bytes")}
    assert_ratios(table, expected | {"GPU memory, larger / small": None})


def test_matmul_is_compared_with_a_resident_product_and_a_raw_read(run):
    tables = run("run_matmul.py", "--tmpfs=FOLDER", scale=1 / 256)
    table, ours, resident = tables["product"], "headrace, into an array", "cuBLAS, resident"
    factors = 2 * 4 * 128**2
    assert sizes(table) == dict.fromkeys([ours, resident, "headrace, the first call"], factors)
    assert table[ours]["operations_per_second"] == pytest.approx(
        2 * 128**3 / table[ours]["seconds"]
    )
    assert_ratios(table, {"into an array / resident": speedup(table, ours, resident)})
    assert sizes(tables["file"]) == {"headrace, into a durable file": factors}

    table, rows = tables["vector"], ("headrace matmul", "headrace raw read")
    assert sizes(table) == {rows[0]: 4 * 241 * 256, rows[1]: 4 * 240 * 256}
    assert_ratios(table, {"matmul / raw read": speedup(table, *rows)})

    table, expected = tables["memory"], {}
    for kind, columns in (("vector", 1), ("matrix", 4)):
        small, large = (name for name in sizes(table) if name.endswith(kind))
        assert [sizes(table)[it] for it in (small, large)] == [
            1024 * (n + columns) for n in (24, 240)
        ]
        expected[f"host memory by a {kind}, 10x / 1x"] = growth(table, large, small, "host_bytes")
    assert_ratios(table, expected)


def test_a_load_from_s3_is_compared_with_boto3_and_with_a_delay(run):
    if runpy.run_path(str(BENCHMARKS / "seaweed.py"))["find_program"]() is None:
        pytest.skip("there is no SeaweedFS: `scripts/setup test` installs it")
    tables = run("run_remote.py", scale=0.001)
    table = tables["object"]
    boto3 = [name for name in table if name.startswith("boto3")]
    assert len(boto3) == 3
    assert sizes(table) == dict.fromkeys(["headrace", *boto3], table["headrace"]["bytes"])
    assert 0 < table["headrace"]["bytes"] - 2_000_000 < 8192  # The file has a header.
    expected = {"headrace / boto3": speedup(table, "headrace", *boto3), "headrace / runai": None}
    assert_ratios(table, expected)

    table = tables["delay to cpu"]
    direct, relayed, late = (f"headrace, {way}" for way in ("direct", "relayed", "30 ms later"))
    assert table[late]["seconds"] >= 0.06  # The header and the tensors are two round trips.
    expected = {"with the delay / without": speedup(table, late, direct, relayed)}
    assert_ratios(table, expected | {"with the delay / relayed": speedup(table, late, relayed)})

    table = tables["requests"]
    many, few = (table[f"requests, {count} tensors"]["requests"] for count in (20_000, 20))
    assert 2 <= many <= 10
    assert_ratios(table, {"many tensors / few": many / few})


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
        ("trials", lambda it, model: it.load(it.HEADRACE, model, "cpu")),
        ("trials", lambda it, model: it.load(it.HEADRACE, model, "cpu", iterate=True)),
        ("trials", lambda it, model: it.raw_read(model, "cpu")),
        ("run_kvikio", lambda it, model: it.read("headrace.kvikio", model, "cpu")),
        ("run_replicas", lambda it, model: it.load(model, "cpu", "the device twice", True)),
        ("run_safetensors", lambda it, model: it.load_file(it.DROP_IN, model, "cpu")),
        ("run_safetensors", lambda it, model: it.get_tensor(it.DROP_IN, model, "cpu")),
        ("run_safetensors", lambda it, model: it.read_on_cpu(it.DROP_IN, model, "cpu")),
    ],
)
def test_a_load_with_one_wrong_byte_is_caught(benchmark, folder, module, trial):
    model = benchmark("synthetic").transformer(folder, 1, 0, SCALE)
    benchmark("run_safetensors").create(model, "cpu")
    assert trial(benchmark(module), model)["bytes"] >= model_bytes(1, 0)
    damage(model.files[0])
    with pytest.raises(ValueError, match="wrong bytes"):
        trial(benchmark(module), model)


def test_a_checkpoint_that_sees_the_next_step_is_caught(benchmark, folder, monkeypatch):
    model, save = benchmark("synthetic").transformer(folder / "model", 1, 0, SCALE), hr.save_async

    def save_zeros(tensors, path):
        return save({name: torch.zeros_like(it) for name, it in tensors.items()}, path)

    monkeypatch.setattr(hr, "save_async", save_zeros)
    with pytest.raises(ValueError, match="wrong bytes"):
        benchmark("run_checkpoints").headrace_pause(model, "cpu")


def test_a_chunk_with_one_wrong_byte_is_caught(benchmark, folder):
    chunks = benchmark("run_chunks")
    data = chunks.Input(folder / "input.npy", 3, 2, "cpu")
    chunks.create(data)
    assert chunks.stream(data, 1)["bytes"] == 3 * 2 * 4096
    damage(data.path)
    for trial in (lambda: chunks.stream(data, 1), lambda: chunks.whole_read(data)):
        with pytest.raises(ValueError, match="wrong bytes"):
            trial()


def test_a_product_of_one_wrong_number_is_caught(benchmark, folder):
    products = benchmark("products")
    a, b = (products.Matrix(folder / f"{seed}.npy", (8, 8), seed) for seed in (1, 2))
    for matrix in (a, b):
        np.save(matrix.path, matrix.values("cpu").numpy())
    assert products.into_array(products.Product(a, b, "cpu"))["bytes"] == 2 * 4 * 64
    damage(a.path)
    with pytest.raises(ValueError, match="wrong values"):
        products.into_array(products.Product(a, b, "cpu"))


def test_a_build_that_loads_wrong_values_fails_the_comparison_of_builds(tmp_path):
    (tmp_path / "headrace").mkdir()
    (tmp_path / "headrace/__init__.py").write_text("""
saved = {}
def save(tensors, *_, **__): saved.update(tensors)
def load(*_, dtype, **__): return {name: -it.to(dtype) for name, it in saved.items()}
""")
    flags = ["--device", "cpu", "--scale", str(SCALE), "--rounds", "1", "--folder", tmp_path]
    command = [sys.executable, BENCHMARKS / "run_builds.py", tmp_path, *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1
    assert "wrong bytes" in result.stderr
