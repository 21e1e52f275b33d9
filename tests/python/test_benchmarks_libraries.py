"""The suites of the drop-ins, the patch and offloading, at a tiny scale. No speed is demanded."""

import importlib

import pytest
from benchmark_tables import assert_ratios, model_bytes, ratios, sizes, speedup

pytest_plugins = ["benchmark_runs"]
pytestmark = pytest.mark.slow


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
