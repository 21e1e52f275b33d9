"""What the ranks of test_sharded_ranks.py run."""

import contextlib
import itertools
import os
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import headrace as hr
import headrace.distributed as hd
from headrace.torch.checkpoint import Reader, Writer

EXAMPLE = Path(__file__).parents[2] / "examples/train_fsdp2.py"

LAYOUTS = {
    "rows": ((4,), [Shard(0)]),
    "columns": ((4,), [Shard(1)]),
    "hybrid": ((2, 2), [Replicate(), Shard(0)]),
    "grid": ((2, 2), [Shard(0), Shard(1)]),
    "replicas": ((4,), [Replicate()]),
}


def whole_tensors():
    """With shards that are uneven, and some that are empty."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"even": (8, 12), "uneven": (7, 5), "short": (2, 3, 4), "empty": (0, 4)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return tensors | {"half": tensors["even"].bfloat16()}


def spread(tensors, mesh, placements):
    return {
        name: distribute_tensor(it.clone(), mesh, placements, src_data_rank=None)
        for name, it in tensors.items()
    }


def zeros_like(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def assert_equal_shards(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(loaded[name].to_local(), tensor.to_local()), name


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def only_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def failures_of(call, *arguments, **options):
    with pytest.raises(dcp.CheckpointException) as raised:
        call(*arguments, **options)
    return {rank: error for rank, (error, _) in raised.value.failures.items()}


def check_resharding(folder, states):
    """Each layout is saved in one of the three formats, and loaded into all layouts."""
    writers = itertools.cycle([Writer, lambda it: Writer(it, compress=True), dcp.FileSystemWriter])
    for (saved, state), writer in zip(states.items(), writers, strict=False):
        dcp.save(state, storage_writer=writer(folder / saved))
        for expected in states.values():
            loaded = zeros_like(expected)
            dcp.load(loaded, storage_reader=Reader(folder / saved))
            assert_equal_shards(loaded, expected)


def check_bytes_moved(folder, states):
    for layout in ("rows", "grid"):
        own = sum(tensor.to_local().nbytes for tensor in states[layout].values())
        with hr.record() as reports:
            dcp.save(states[layout], storage_writer=Writer(folder / "moved"))
            dcp.load(zeros_like(states[layout]), storage_reader=Reader(folder / "moved"))
        assert [report.bytes for report in reports] == [own, own]
        assert reports[1].verified_bytes == own


def check_pipeline_stages(folder):
    rank = dist.get_rank()
    state = {"layers": {str(rank): torch.full((3,), rank)}, "seeds": {f"rank{rank}": 10 + rank}}
    dcp.save(state, storage_writer=Writer(folder / "stages"))
    other = (rank + 1) % 4
    loaded = {"layers": {str(other): torch.zeros(3).long()}, "seeds": {f"rank{other}": 0}}
    dcp.load(loaded, storage_reader=Reader(folder / "stages"))
    assert loaded["layers"][str(other)].tolist() == [other] * 3
    assert loaded["seeds"] == {f"rank{other}": 10 + other}


def check_stages_on_their_own_meshes(folder, mesh):
    """Each half of the ranks shards its own layer, and then loads that of the other half."""

    def layer(stage):
        tensors = {f"layer{stage}": whole_tensors()["uneven"] + stage}
        return spread(tensors, mesh["data"], [Shard(0)])

    stage = mesh["stage"].get_local_rank()
    dcp.async_save(layer(stage), storage_writer=Writer(folder / "meshes")).result()
    loaded = zeros_like(layer(1 - stage))
    dcp.load(loaded, storage_reader=Reader(folder / "meshes"))
    assert_equal_shards(loaded, layer(1 - stage))


def check_background_saves(folder, states):
    """With a planner that sends no plan after its first."""
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
    for step in range(3):
        state = {name: tensor + step for name, tensor in states["hybrid"].items()}
        expected = {name: tensor.clone() for name, tensor in state.items()}
        saving = dcp.async_save(state, storage_writer=Writer(folder / "async"), planner=planner)
        for tensor in state.values():
            tensor.zero_()
        saving.result()
        dcp.load(state, storage_reader=Reader(folder / "async"))
        assert_equal_shards(state, expected)


def check_damage(folder, states):
    """No rank of the columns reads all of a part of the rows."""

    def damage():
        path = folder / "damaged/model-00003-of-00005.safetensors"
        content = bytearray(path.read_bytes())
        content[-1] ^= 1
        path.write_bytes(content)

    dcp.save(states["rows"], storage_writer=Writer(folder / "damaged"))
    only_rank_0(damage)
    for layout in ("rows", "columns"):
        state = zeros_like(states[layout])
        (error,) = failures_of(dcp.load, state, storage_reader=Reader(folder / "damaged")).values()
        assert isinstance(error, hr.ChecksumError)
        dcp.load(state, storage_reader=Reader(folder / "damaged", verify=False))


def check_failed_saves(folder, states):
    rank, path, state = dist.get_rank(), folder / "kept", states["rows"]
    dcp.save(state, storage_writer=Writer(path))
    names = names_in(path)
    changed = zeros_like(state)

    foreign = changed | ({"odd": range(3)} if rank == 2 else {})
    ((failed, error),) = failures_of(dcp.save, foreign, storage_writer=Writer(path)).items()
    assert failed == 2
    assert "'odd' is an object of the class" in str(error)
    errors = failures_of(dcp.save, changed, storage_writer=Writer(path, compress=rank != 0))
    assert "only some of the ranks would compress" in str(errors[0])
    (folder / "elsewhere").mkdir(exist_ok=True)
    apart = Writer(folder / "elsewhere" if rank == 3 else path)
    assert "one folder" in str(failures_of(dcp.save, changed, storage_writer=apart)[0])

    dcp.load(changed, storage_reader=Reader(path))
    assert_equal_shards(changed, state)
    assert names_in(path) == names


def check_different_checkpoints(folder, states):
    reader = Reader(folder / ("rows" if dist.get_rank() else "grid"))
    errors = failures_of(dcp.load, zeros_like(states["rows"]), storage_reader=reader)
    assert isinstance(errors[0], hr.FileChangedError)


def check_passing_failure(folder, states):
    """One rank would find the folder at a second try."""

    class Late(Reader):
        def read_metadata(self, **kwargs):  # PyTorch looks for that name.
            self.reset(folder / ("late" if dist.get_rank() == 1 and not kwargs else "rows"))
            return super().read_metadata(**kwargs)

    errors = failures_of(dcp.load, zeros_like(states["rows"]), storage_reader=Late())
    assert list(errors) == [1]
    assert "No such file" in str(errors[1])


def check_ordinary_model(folder, states):
    only_rank_0(lambda: hr.save(whole_tensors(), folder / "ordinary", max_shard_size=400))
    loaded = zeros_like(states["grid"])
    dcp.load(loaded, storage_reader=Reader(folder / "ordinary"))
    assert_equal_shards(loaded, states["grid"])


def check_load_of_whole_tensors(folder):
    loaded = hd.load(folder / "grid", framework="torch")
    torch.testing.assert_close(loaded, whole_tensors(), rtol=0, atol=0)


def check_all(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
    meshes = {(4,): init_device_mesh("cpu", (4,)), (2, 2): grid}
    states = {
        name: spread(whole_tensors(), meshes[shape], placements)
        for name, (shape, placements) in LAYOUTS.items()
    }
    check_resharding(folder, states)
    check_bytes_moved(folder, states)
    check_pipeline_stages(folder)
    check_stages_on_their_own_meshes(folder, grid)
    check_background_saves(folder, states)
    check_damage(folder, states)
    check_failed_saves(folder, states)
    check_different_checkpoints(folder, states)
    check_passing_failure(folder, states)
    check_ordinary_model(folder, states)
    check_load_of_whole_tensors(folder)


def check_on_one_gpu(folder):
    """The ranks share the GPU, and so use no collective on it."""
    torch.cuda.set_device(0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    whole = torch.randn(3000, 2048, generator=torch.Generator().manual_seed(0)).cuda()

    def shard(tensor, axis):
        local = tensor.chunk(2, axis)[dist.get_rank()].contiguous().clone()
        return {"w": DTensor.from_local(local, mesh, [Shard(axis)])}

    for compress in (False, True):
        dcp.save(shard(whole, 0), storage_writer=Writer(folder / "now", compress=compress))
        with torch.cuda.stream(torch.cuda.Stream()):
            state = shard(torch.zeros_like(whole), 0)
            torch.cuda._sleep(100_000_000)
            state["w"].to_local().copy_(shard(whole, 0)["w"].to_local())
            writer = Writer(folder / "later", compress=compress)
            saving = dcp.async_save(state, storage_writer=writer)
            state["w"].to_local().zero_()
            saving.result()
        torch.cuda.synchronize()
        for name, axis in itertools.product(["now", "later"], [0, 1]):
            loaded = shard(torch.zeros_like(whole), axis)
            dcp.load(loaded, storage_reader=Reader(folder / name))
            assert_equal_shards(loaded, shard(whole, axis))


def save_until_killed(folder, first, saved):
    """Each save fills all tensors with its step. Two of every four are compressed."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    with contextlib.suppress(RuntimeError):  # Another rank has been killed.
        for step in itertools.count(first):
            local = torch.full((16, 1024), step)
            state = {f"t{i}": DTensor.from_local(local, mesh, [Shard(i % 2)]) for i in range(4)}
            writer = Writer(folder, compress=step % 4 < 2)
            dcp.save(state | {"step": step}, storage_writer=writer)
            saved[dist.get_rank()] = step
    os._exit(0)


def run_example(log, *arguments):
    with log.open("a") as lines, contextlib.redirect_stdout(lines):
        runpy.run_path(str(EXAMPLE))["train"](*arguments)


def resume_example(log, device):
    for steps in (5, 10):
        run_example(log, str(log.with_name("run")), steps, device, 1)
