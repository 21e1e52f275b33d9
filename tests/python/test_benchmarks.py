"""The suites that load and save models, on the host and at a tiny scale. No speed is demanded."""

import pytest
from benchmark_runs import run
from benchmark_tables import assert_ratios, growth, model_bytes, ratios, sizes, speedup

pytest_plugins = ["benchmark_runs"]
pytestmark = pytest.mark.slow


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


def test_two_builds_are_compared_by_their_times(results):
    moved = dict.fromkeys(("model", "cast", "save"), model_bytes(7, 1))
    moved |= {"read": 1 << 20, "gather": 1 << 20, "small": 20 * 16384}
    for name, size in moved.items():
        table = results["builds"][name]
        assert sizes(table) == {"this build": size, "the other build": size}
        slowdown = speedup(table, "the other build", "this build")
        assert_ratios(table, {"time, this / the other": slowdown})
        assert table["time, this / the other"]["target"] == "<= 1.04"


def test_the_pause_of_a_checkpoint_is_compared_with_pytorchs(results):
    table, size = results["checkpoints"]["pause"], model_bytes(16, 1)
    ours, theirs, limit = "headrace save_async", "torch async_save", "PCIe, to the host"
    savers = [ours, f"{ours}, the first", theirs, f"{theirs}, the first", "torch.save"]
    assert sizes(table) == dict.fromkeys(savers, size) | {limit: 4 * size}
    assert_ratios(table, {"pause / the bytes over PCIe": speedup(table, limit, ours)})


def test_a_pt_file_is_compared_with_safetensors_and_torch_load(results):
    table, ours, same = results["pytorch"]["cached"], "headrace, .pt", "headrace, safetensors"
    peers = ["torch.load", "torch.load, mmap then copies"]
    assert sizes(table) == dict.fromkeys([ours, same, *peers], model_bytes(16, 1))
    expected = {
        ".pt / safetensors": speedup(table, ours, same),
        ".pt / torch.load at its best": min(speedup(table, ours, peer) for peer in peers),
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
