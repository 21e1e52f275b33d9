"""The plan behind `--load-format headrace`, without vLLM.

The reference is the same loading code, run on ordinary tensors with no plan.
"""

import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from machine import DRIVER, GPU, MIB
from processes import open_files

import headrace as hr
from headrace.vllm._plan import Plan

_generator = torch.Generator().manual_seed(0)
STORED = {
    "a": torch.randn(64, 96, generator=_generator).bfloat16(),
    "b": torch.randn(64, 96, generator=_generator).bfloat16(),
    "cube": torch.randn(5, 6, 7, generator=_generator),
    "packed": torch.randint(256, (64, 96), generator=_generator, dtype=torch.uint8),
    "scale": torch.tensor(0.5),
}

on_devices = pytest.mark.parametrize(
    "where", ["cpu", pytest.param(GPU, marks=pytest.mark.real_gpu)]
)


@pytest.fixture(scope="module", params=["safetensors", "hrz"])
def path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / f"model.{request.param}"
    hr.save(STORED, path)
    return str(path)


def weights_of(plan, path, stored=STORED):
    """As the loader gives them: vLLM has tensors of its own only for a plain file."""
    model = plan.open(path)
    if model.format == "hrz":
        return dict(plan.unread(model, stored))
    return dict(plan.mapped(model, ((name, it.clone()) for name, it in stored.items())))


def reports_of_equal_load(load, path, where, shape=(64, 96), dtype=torch.bfloat16, may_wait=True):
    ours, theirs = (torch.full(shape, 3, dtype=dtype, device=where) for _ in range(2))
    load(theirs, copy.deepcopy(STORED))
    with Plan(may_wait) as plan:
        weights = weights_of(plan, path)
        with hr.record() as reports:
            load(ours, weights)
            del weights
            plan.finish_reads()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return reports


def fused(out, w):
    out.data[:32].copy_(w["a"].narrow(0, 32, 32))
    out.narrow(0, 32, 32).copy_(w["b"].chunk(2)[0])


def columns(out, w):
    out[:, :48].copy_(w["a"][:, 48:])
    out[:, 48:].copy_(w["b"].split(48, dim=1)[0])


def transposed(out, w):
    out[:, :64].copy_(w["a"].narrow(1, 8, 64).t())
    out.T[64:].copy_(w["b"].T[:32])


def cast(out, w):
    out.view(torch.float16)[:32].copy_(w["a"][:32])
    out[32:].copy_(w["b"][32:].to("cpu").contiguous())


@on_devices
@pytest.mark.parametrize("may_wait", [False, True])
@pytest.mark.parametrize("load", [fused, columns, transposed, cast])
def test_copies_of_slices_become_reads_of_just_those_bytes(path, where, load, may_wait):
    reports = reports_of_equal_load(load, path, where, may_wait=may_wait)
    assert sum(report.bytes for report in reports) == STORED["a"].nbytes
    assert len(reports) == (1 if may_wait else 2)


@on_devices
def test_bits_that_are_taken_for_another_type_are_read_as_they_are(path, where):
    def load(out, w):
        out.copy_(w["packed"].view(torch.int8)[:, :48])

    (report,) = reports_of_equal_load(load, path, where, (64, 48), torch.int8)
    assert report.bytes == 64 * 48


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


UNPLANNED = {
    "arithmetic": lambda out, w: out.copy_(w["a"] * w["scale"].item()),
    "a join": lambda out, w: out.copy_(torch.cat(tensors=[w["a"][:32], w["b"][32:]])),
    "a cast first": lambda out, w: out.copy_(w["a"].to(out.device, torch.float32)),
    "a copy first": lambda out, w: out.copy_(w["a"].t().reshape(64, 96)),
    "an index": lambda out, w: out.copy_(w["a"][list(range(63, -1, -1))]),
    "a stored index": lambda out, w: out[: w["packed"][0, 0]].zero_(),
    "a broadcast": lambda out, w: out.copy_(w["a"][3]),
    "integers": lambda out, w: out.copy_(w["packed"]),
    "other axes": lambda out, w: out[0].copy_(w["a"].view(-1)[48:144]),
    "an assignment": lambda out, w: out.__setitem__(..., w["a"]),
    "NumPy": lambda out, w: out.copy_(torch.from_numpy(w["packed"].numpy())),
    "a parameter": lambda out, w: out.copy_(torch.nn.Parameter(w["a"]).data),
    "a deep copy": lambda out, w: out.copy_(copy.deepcopy(w["a"])),
    "another thread": lambda out, w: in_thread(out.copy_, w["a"][:]),
    "a changed source": lambda out, w: (w["a"][:3].neg_(), out.copy_(w["a"])),
    "a source changed later": lambda out, w: (out.copy_(w["a"]), w["a"].zero_()),
    "a filled source": lambda out, w: out.copy_(w["a"].copy_(w["b"])),
    "a write after": lambda out, w: (out.copy_(w["a"]), out[60:].data.fill_(0)),
    "a write before": lambda out, w: (out.fill_(1), out[:9].copy_(w["a"][:9])),
    "a use after": lambda out, w: out.copy_(out.copy_(w["a"]).t().reshape(64, 96)),
    "overlapping copies": lambda out, w: (out.copy_(w["a"]), out[9:].copy_(w["b"][9:])),
    "a repeated copy": lambda out, w: (out.copy_(w["b"]), out.copy_(w["a"])),
    "a temporary": lambda out, w: out.add_(torch.empty_like(out).copy_(w["a"])),
}


@on_devices
@pytest.mark.parametrize("name", UNPLANNED)
def test_other_code_sees_the_values_that_it_would_have_seen(path, where, name):
    reports_of_equal_load(UNPLANNED[name], path, where)


@on_devices
@settings(max_examples=30)
@given(index=hnp.basic_indices((5, 6, 7), allow_newaxis=True), data=st.data())
def test_any_view_fills_any_strided_destination(path, where, index, data):
    parts = index if isinstance(index, tuple) else (index,)
    # PyTorch has no negative steps.
    parts = tuple(slice(it.stop, it.start, -it.step) if is_reversed(it) else it for it in parts)
    shape = STORED["cube"][parts].shape
    axes = data.draw(st.permutations(range(len(shape))))

    def load(out, w):
        out[..., 1].copy_(w["cube"][parts].permute(axes))

    reports_of_equal_load(load, path, where, (*(shape[axis] for axis in axes), 2), torch.float32)


def is_reversed(part):
    return isinstance(part, slice) and (part.step or 1) < 0


def test_a_copy_of_the_wrong_shape_raises_pytorchs_error_and_closes_the_files(path):
    with pytest.raises(RuntimeError, match="must match the size"), Plan(may_wait=True) as plan:
        torch.empty(5, 5).copy_(weights_of(plan, path)["a"])
    assert path not in open_files()


def test_weights_that_the_model_keeps_are_plain_afterwards(path):
    with Plan(may_wait=True) as plan:
        kept = weights_of(plan, path)["a"][:, :8]
    assert (type(kept), vars(kept)) == (torch.Tensor, {})
    assert torch.equal(kept, STORED["a"][:, :8])
    assert path not in open_files()


@pytest.mark.real_gpu
def test_a_read_follows_earlier_writes_on_any_stream(path):
    out = torch.empty(64, 96, dtype=torch.bfloat16, device=GPU)
    with Plan(may_wait=True) as plan, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        out.fill_(1)
        out.copy_(weights_of(plan, path)["a"])
    torch.cuda.synchronize()
    assert torch.equal(out.cpu(), STORED["a"])


@pytest.mark.real_gpu
@pytest.mark.parametrize("suffix", ["safetensors", "hrz"])
def test_nothing_stays_in_gpu_memory(folder, suffix):
    stored, path = {"w": torch.randn(8192, 8192).bfloat16()}, str(folder / f"model.{suffix}")
    hr.save(stored, path)
    out = torch.empty(8192, 4096, dtype=torch.float16, device=GPU)

    def free_after_load():
        with Plan(may_wait=True) as plan:
            out.copy_(weights_of(plan, path, stored)["w"][:, 4096:])
        return torch.cuda.mem_get_info()[0]

    before, reserved = torch.cuda.mem_get_info()[0], torch.cuda.memory_reserved()
    first = free_after_load()
    assert before - first <= 16 * MIB  # The driver keeps the code of the kernels.
    assert free_after_load() == first
    assert torch.cuda.memory_reserved() == reserved
    assert torch.equal(out.cpu(), stored["w"][:, 4096:].half())


@pytest.mark.fake_gpu
def test_a_plan_frees_all_that_its_engine_took_from_the_driver(path):
    class Resources(ctypes.Structure):
        _fields_ = [(name, ctypes.c_long) for name in ("device", "pinned", "streams", "events")]

    def in_use():
        control = (ctypes.c_void_p * 7).in_dll(DRIVER, "headrace_fake_control")
        resources = ctypes.CFUNCTYPE(Resources)(control[6])()
        return resources.device, resources.pinned

    out = hr.empty((64, 48), "float32", device=GPU)
    before = in_use()
    with Plan(may_wait=True) as plan:
        model = plan.open(path)
        model.read([hr.Read("a", index=(slice(None), slice(48)), into=out)])
        assert in_use()[0] > before[0]
    assert in_use() == before
