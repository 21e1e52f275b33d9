"""The suites of transfers, arrays and matmul, at a tiny scale. No speed is demanded."""

import pytest
from benchmark_tables import assert_ratios, growth, ratios, sizes, speedup

pytest_plugins = ["benchmark_runs"]
pytestmark = pytest.mark.slow


def test_mid_size_reads_cover_the_file_one_and_two_at_a_time(results):
    table = results["transfers"]["mid-size"]
    rows = [f"{mib} MiB, {count} in flight" for mib in (16, 32, 64) for count in (1, 2)]
    assert sizes(table) == dict.fromkeys(rows, 1 << 20)
    assert_ratios(table, {f"{row} / PCIe": None for row in rows})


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
