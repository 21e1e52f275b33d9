"""Tests that every rank runs at once. test_distributed.py starts them."""

import errno
import gc
import itertools
import os
import re
import resource
import signal
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from machine import GPU
from places import NATIVE, NUMPY, TORCH, assert_same_model, to_numpy
from references import assert_same, reference_load

import headrace as hr
import headrace.distributed as hd
from headrace.distributed._ranks import Ranks

ROOT = Path(__file__).parents[2]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_LAST = RANK == SIZE - 1
FOLDER_NUMBERS = itertools.count()

SHAPES = {"embed": (700, 301), "up": (301, 400), "thin": (2, 5), "bias": (301,), "none": (0, 3)}
MODEL = {
    name: np.random.default_rng(shape).random(shape, "float32") for name, shape in SHAPES.items()
}
BYTES = sum(array.nbytes for array in MODEL.values())
SPLIT = {"embed": 0, "up": -1, "thin": 0}

on_each_place = pytest.mark.parametrize("place", NATIVE + NUMPY + TORCH)


@pytest.fixture(scope="session", autouse=True)
def _world():
    dist.init_process_group(os.environ["RANKS_BACKEND"], timeout=timedelta(seconds=80))
    yield
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def groups(_world):
    """The last one, two and three ranks, whose numbers in the group are not those in the world."""
    return [dist.new_group(range(first, SIZE)) for first in range(SIZE)]


@pytest.fixture
def shared():
    path = Path(os.environ["RANKS_FOLDER"], str(next(FOLDER_NUMBERS)))
    path.mkdir(exist_ok=True)
    return path


@pytest.fixture
def saved(shared):
    if RANK == 0:
        hr.save(MODEL, shared / "model", max_shard_size="500kB")
    dist.barrier()
    return shared / "model"


def everyones(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def parts_of(arrays, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)

    def part(array, axis):
        chunks = torch.from_numpy(array.copy()).chunk(size, axis)
        return chunks[rank].numpy() if rank < len(chunks) else array.take([], axis)

    return {name: part(it, SPLIT[name]) if name in SPLIT else it for name, it in arrays.items()}


def stored(folder):
    """As other programs find it, while no rank changes it."""
    dist.barrier()
    arrays = reference_load(folder)
    dist.barrier()
    return arrays


@on_each_place
def test_a_replicated_load_reads_each_byte_once(place, saved, groups):
    for group in groups[: RANK + 1]:
        engine = hr.Engine(threads=2)
        with hr.record() as reports:
            tensors = hd.load(saved, group=group, engine=engine, **place.options)
        assert_same_model(tensors, MODEL)
        assert all(map(place.holds, tensors.values()))
        read = sum(counters.bytes for counters in engine.counters())
        assert sum(everyones(read, group)) == BYTES
        assert [(it.bytes, it.routes.get("ranks", 0)) for it in reports] == [(BYTES, BYTES - read)]


@pytest.mark.parametrize("place", NATIVE)
def test_ranks_replace_a_model_by_a_compressed_one_and_load_that(place, saved):
    own = hd.load(saved, split=SPLIT, **place.options)
    report = hd.save(own, saved, split=SPLIT, compress=True)
    assert not any(".safetensors" in path.name for path in saved.iterdir())
    assert sum(everyones(report.stored_bytes)) < 0.9 * sum(everyones(report.bytes)) == 0.9 * BYTES
    assert_same_model(hd.load(saved, split=SPLIT, **place.options), parts_of(MODEL))
    with hr.record() as reports:
        assert_same_model(hd.load(saved, **place.options), MODEL)
    (report,) = reports
    assert (report.bytes, report.stored_bytes) == (BYTES, sum(report.routes.values()))
    assert sum(everyones(report.verified_bytes)) == BYTES
    if SIZE > 1:
        with pytest.raises(hr.ArgumentError, match="only some of the ranks would compress"):
            hd.save(own, saved, split=SPLIT, compress=IS_LAST)
    hd.save(own, saved, split=SPLIT)
    assert_same_model(stored(saved), MODEL)


def test_a_replicated_load_takes_a_url(saved, web):
    assert_same_model(hd.load(web.put_folder("model", saved) + "?key=1"), MODEL)


@on_each_place
def test_slices_are_saved_as_one_model_that_any_number_of_ranks_load(place, saved, groups):
    own = hd.load(saved, split=SPLIT, **place.options)
    assert_same_model(own, parts_of(MODEL))
    report = hd.save(own, saved, split=SPLIT)
    assert sum(everyones(report.bytes)) == BYTES
    assert_same_model(stored(saved), MODEL)
    for group in groups[: RANK + 1]:
        again = hd.load(saved, group=group, split=SPLIT, **place.options)
        assert_same_model(again, parts_of(MODEL, group))


@pytest.mark.parametrize("place", TORCH)
def test_into_takes_parts_and_casts(place, saved):
    expected = parts_of(MODEL)
    zeros = {name: torch.zeros(it.shape, dtype=torch.float64) for name, it in expected.items()}
    module = torch.nn.ParameterDict(zeros).to(place.device)
    assert hd.load(saved, into=module, split=SPLIT) is module
    assert_same_model(module.state_dict(), {k: v.astype("float64") for k, v in expected.items()})


def test_a_split_takes_the_names_that_prefix_and_rename_give(shared):
    hd.save({"model": {"up": MODEL["up"], "step": 3}, "bias": MODEL["bias"]}, shared)
    part = parts_of(MODEL)["up"]
    own = hd.load(shared, prefix="model", split={"up": -1}, framework="numpy")
    np.testing.assert_equal(own, {"up": part, "step": 3})
    own = hd.load(shared, prefix="model", rename={"up": "w"}, split={"w": -1})
    assert_same_model(own, {"w": part})


def test_a_module_that_lacks_a_part_is_refused_unless_the_load_is_lenient(shared):
    hd.save({"0.weight": np.ones(2, "float32"), "1.weight": np.ones(2, "float32")}, shared / "m")
    module = torch.nn.Sequential(torch.nn.PReLU(2))
    with pytest.raises(hr.ArgumentError, match=r"no place for '1\.weight'"):
        hd.load(shared / "m", into=module, strict=not IS_LAST)
    assert hd.load(shared / "m", into=module, strict=False)[0].weight.tolist() == [1, 1]


def test_an_overflow_fails_all_ranks_if_one_of_them_checks(shared):
    hd.save({"ids": np.array([2**31 + 5, 1])}, shared / "m")
    options = {"dtype": "int32", "framework": "numpy"}
    with pytest.raises(hr.UnsupportedError, match="'ids'"):
        hd.load(shared / "m", casting="checked" if IS_LAST else "unsafe", **options)
    assert hd.load(shared / "m", casting="unsafe", **options)["ids"].tolist() == [5 - 2**31, 1]


def test_each_rank_may_have_its_own_names_and_slices(saved, shared):
    names = ["embed", "up" if IS_LAST else "bias"]
    tensors = hd.load(saved, names=names, slices={"embed": np.s_[RANK::5]}, framework="numpy")
    assert_same_model(tensors, {"embed": MODEL["embed"][RANK::5], names[1]: MODEL[names[1]]})
    copy = shared / str(RANK) / "embed.npy"
    copy.parent.mkdir()
    np.save(copy, MODEL["embed"])
    assert_same(hd.load(copy, framework="numpy"), MODEL["embed"])


def test_checkpoints_are_merged_with_their_ties_and_plain_values(shared):
    weight = MODEL["embed"]
    own = {"model": {"embed": weight, "head": weight}, "step": 7, "random": {RANK: np.arange(RANK)}}
    hd.save(own, shared)
    expected = own | {"random": {rank: np.arange(rank) for rank in range(SIZE)}}
    for load in (hr.load, hd.load):
        state = load(shared, framework="numpy")
        np.testing.assert_equal(state, expected)
        assert state["model"]["embed"] is state["model"]["head"]


def test_a_flat_dict_merges_with_a_nested_one_and_tied_parts_stay_tied(shared):
    part = parts_of(MODEL)["up"]
    own = {"up": part, "twin": part} | ({"step": 1.5} if IS_LAST else {})
    hd.save(own, shared, split={"up": 1, "twin": 1})
    state = hr.load(shared, framework="numpy")
    np.testing.assert_equal(state, {"up": MODEL["up"], "twin": MODEL["up"], "step": 1.5})
    assert state["up"] is state["twin"]


def test_tied_parts_stay_tied_where_a_rank_has_no_rows(shared):
    split = {"thin": 0, "twin": 0}
    part = parts_of(MODEL)["thin"]
    hd.save({"thin": part, "twin": part}, shared, split=split)
    state = hr.load(shared, framework="numpy")
    assert_same(state["thin"], MODEL["thin"])
    assert state["thin"] is state["twin"]
    assert_same(hd.load(shared, split=split, framework="numpy")["twin"], part)


def test_the_stages_of_a_pipeline_keep_their_versions_strides_and_shared_layers(shared):
    norm = torch.nn.BatchNorm1d(2)
    stage = torch.nn.ModuleDict({f"{RANK}a": norm, f"{RANK}b": norm})
    versions = {"": 1} | {f"{rank}{part}": 2 for rank in range(SIZE) for part in "ab"}
    hd.save(stage, shared / "flat")
    hd.save({"model": stage.state_dict(), RANK: torch.ones(2, 3).T}, shared / "nested")
    flat, nested = (hd.load(shared / name, framework="torch") for name in ("flat", "nested"))
    assert stored(shared / "flat").keys() == flat.keys()
    for state in (flat, nested["model"]):
        assert {name: entry["version"] for name, entry in state._metadata.items()} == versions
        assert state["0a.weight"] is state["0b.weight"]
    assert nested[SIZE - 1].stride() == (1, 3)


def test_the_file_of_a_diffusers_folder_gets_shards_with_the_usual_names_and_one_mark(shared):
    path = shared / "diffusion_pytorch_model.safetensors"
    for step in (1, 2):
        hd.save({str(RANK): np.full(3, step)}, path)
    assert hr.load(path, framework="numpy")[str(RANK)].tolist() == [2, 2, 2]
    shards = sorted(shared.glob("*.safetensors"))
    names = [f"{path.stem}-{rank + 1:05}-of-{SIZE:05}.safetensors" for rank in range(SIZE)]
    assert [shard.name for shard in shards] == (names if SIZE > 1 else [path.name])
    (mark,) = {re.search(rb'"2:\w+:(\w+)', shard.read_bytes())[1] for shard in shards}
    assert (int(mark, 16) != 0) == (SIZE > 1)


def test_new_shards_get_only_the_rights_that_all_old_ones_gave(shared):
    hd.save({str(RANK): np.ones(3)}, shared)
    if IS_LAST:
        max(shared.glob("*.safetensors")).chmod(0o600)
    hd.save({str(RANK): np.zeros(3)}, shared)
    assert {shard.stat().st_mode & 0o777 for shard in shared.glob("*.safetensors")} == {0o600}


def test_a_packed_type_is_split_between_bytes(shared):
    pairs = torch.arange(20, dtype=torch.uint8).reshape(5, 4)
    hd.save({"up": pairs.view(torch.float4_e2m1fn_x2)}, shared)
    own = hd.load(shared, split={"up": -1}, framework="torch")
    assert_same(own["up"].view(torch.uint8).numpy(), parts_of({"up": pairs.numpy()})["up"])
    hd.save(own, shared, split={"up": -1})
    assert torch.equal(hr.load(shared, framework="torch")["up"].view(torch.uint8), pairs)


def failing_names():
    yield "embed"
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"path": 5}, hr.ArgumentTypeError, "the path must be"),
        ({"path": "absent"}, hr.NotFoundError, "absent"),
        ({"names": ["absent"]}, hr.NoTensorError, "absent"),
        ({"device": "cuda:99"}, hr.NoDeviceError, "99"),
        ({"device": ["cpu", "cpu"]}, hr.ArgumentError, "one device"),
        ({"split": {"bias": 1}}, hr.OutOfRangeError, "no axis 1"),
        ({"split": {"bias": 2**40}}, hr.OutOfRangeError, "no axis"),
        ({"split": {"bias": "rows"}}, hr.ArgumentTypeError, "an integer"),
        ({"split": {"absent": 0}}, hr.NoTensorError, "absent"),
        ({"split": {"up": 0}, "slices": {"up": 0}}, hr.ArgumentError, "both"),
        ({"into": {"bias": np.zeros(2, "float32")}}, hr.ArgumentError, "too small"),
        ({"names": failing_names()}, ZeroDivisionError if IS_LAST else hr.CancelledError, "a bug"),
    ],
)
def test_one_ranks_bad_argument_fails_all_and_they_go_on(saved, arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        hd.load(**{"path": saved} | (arguments if IS_LAST else {}))
    assert (f"on rank {SIZE - 1}," in str(caught.value)) != IS_LAST
    assert_same_model(hd.load(saved), MODEL)


def test_ranks_that_make_different_calls_are_all_refused(saved):
    with pytest.raises(hr.ArgumentError, match="Make the same calls"):
        hd.save(MODEL, saved) if IS_LAST else hd.load(saved)


def test_a_group_that_cannot_be_used_is_refused(saved, groups):
    with pytest.raises(hr.ArgumentTypeError, match="a process group"):
        hd.load(saved, group=[0, 1])
    if not IS_LAST:
        with pytest.raises(hr.ArgumentError, match="not in the group"):
            hd.load(saved, group=groups[-1])


@pytest.mark.parametrize(
    ("own", "split", "words"),
    [
        ({"w": np.full(3, RANK)}, None, "differs between ranks"),
        ({"state": {"step": RANK}}, None, r"\['state'\]\['step'\]: rank 1 has another value"),
        ({"flag": True if IS_LAST else 1}, None, "another value"),
        ([MODEL["up"], MODEL["up" if IS_LAST else "bias"]], None, "ties it otherwise"),
        ([MODEL["up"], MODEL["up"]], {"0": 0}, "does not treat them alike"),
        ({"a": MODEL["up"]}, {"a": 0} if IS_LAST else None, "split along axis 0"),
    ],
)
def test_a_save_that_would_lose_something_is_refused(saved, own, split, words):
    with pytest.raises(hr.ArgumentError, match=words):
        hd.save(own, saved, split=split)
    assert_same_model(stored(saved), MODEL)


def test_a_rank_that_cannot_write_fails_all_and_leaves_the_previous_model(saved):
    before = everyones(sorted(saved.iterdir()))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]) if IS_LAST else limits)
    try:
        with pytest.raises(hr.NoSpaceError) as caught:
            hd.save({f"w{RANK}": MODEL["embed"]}, saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert_same_model(stored(saved), MODEL)
    assert sorted(saved.iterdir()) == before[0]


@pytest.mark.parametrize("victim", [0, SIZE - 1])
def test_a_rank_that_drops_out_once_the_shards_are_named_leaves_the_previous_model(
    saved, victim, monkeypatch
):
    group = dist.new_group(timeout=timedelta(seconds=80))
    gather = Ranks.all_gather

    def gather_until_named(self, message):
        if victim == RANK and any(saved.glob(f"model*-0000{RANK + 1}-of-00003.*")):
            raise KeyboardInterrupt
        return gather(self, message)

    if RANK == 0:
        hr.save(MODEL, saved)  # As one file, so that any shard is a new one.
    dist.barrier()
    monkeypatch.setattr(Ranks, "all_gather", gather_until_named)
    with pytest.raises(KeyboardInterrupt if victim == RANK else RuntimeError) as caught:
        hd.save({f"w{RANK}": MODEL["embed"]}, saved, group=group)
    # Its connections close with the last reference, as they would if the process had died.
    dist.destroy_process_group(group)
    del group, caught
    gc.collect()
    assert_same_model(stored(saved), MODEL)


@pytest.mark.real_gpu
@pytest.mark.parametrize("sizes", [[300] * SIZE, [0] * (SIZE - 1) + [77]])
def test_gpu_memory_is_shared_where_it_lies(sizes):
    """A load on one rank shares nothing, and one over gloo shares host memory."""
    ranks = Ranks(None)
    ranks.device = 0
    expected = torch.arange(sum(sizes), device=GPU).to(torch.uint8)
    memory = torch.zeros_like(expected)
    memory.split(sizes)[RANK].copy_(expected.split(sizes)[RANK])
    with torch.device("cpu"):  # A default device must not turn the memory into a copy.
        ranks.share(memory.data_ptr(), sizes)
    assert_same(to_numpy(memory), to_numpy(expected))
