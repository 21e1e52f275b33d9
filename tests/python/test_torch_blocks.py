"""The blocks that PyTorch's allocator cuts a large load's tensors from."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from machine import MIB
from processes import run_python
from references import reference_save

from headrace._memory.frameworks.torch_blocks import in_blocks


@pytest.fixture(autouse=True)
def _untuned(monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)


def requests_for(nbytes, count, backend="native", room=1 << 40):
    """What the allocator is asked for, in order: a block by its size, and a tensor as "t"."""
    asked = []

    def empty(size, **_):
        asked.append(size)
        if size > room:
            raise MemoryError

    numbers = itertools.count()
    cuda = SimpleNamespace(get_allocator_backend=lambda: backend, OutOfMemoryError=MemoryError)
    torch = SimpleNamespace(cuda=cuda, empty=empty, uint8=None)
    make = in_blocks(torch, lambda: asked.append("t") or next(numbers), nbytes, count, 0)
    assert [make() for _ in range(count)] == list(range(count))
    return asked


@pytest.mark.parametrize(
    ("nbytes", "count", "expected"),
    [
        (256 * MIB, 5, [512 * MIB, *"tt", 512 * MIB, *"ttt"]),
        (128 * MIB + 1, 5, [384 * MIB + 1536, *"ttt", 256 * MIB + 1024, *"tt"]),
        (256 * MIB + 1, 2, [*"tt"]),
        (MIB, 3, [*"ttt"]),
    ],
    ids=["full", "rounded", "too large", "too small"],
)
def test_a_block_holds_just_its_tensors(nbytes, count, expected):
    assert requests_for(nbytes, count) == expected


def test_a_block_that_does_not_fit_is_the_last():
    assert requests_for(256 * MIB, 4, room=0) == [512 * MIB, *"tttt"]


def test_another_allocator_or_a_tuned_one_is_left_alone(monkeypatch):
    assert requests_for(8 * MIB, 2, backend="pluggable") == [*"tt"]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "roundup_power2_divisions:4")
    assert requests_for(8 * MIB, 2) == [*"tt"]


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """12 layers of two weights, of 56 and 40 MiB."""
    sizes = {"a": 56 * MIB, "b": 40 * MIB}
    model = {f"{i:02}{it}": np.full(sizes[it], i, np.uint8) for i in range(12) for it in sizes}
    return reference_save(model, tmp_path_factory.mktemp("blocks") / "m.safetensors")


@pytest.mark.real_gpu
@pytest.mark.parametrize(("setting", "segments"), [("", 3), ("backend:native", 24)])
def test_a_large_load_takes_few_segments_and_gives_a_kind_back(large_model, setting, segments):
    code = """
        import torch
        tensors = hr.load(sys.argv[1], device="cuda:0", framework="torch")
        print(torch.cuda.memory_stats()["segment.all.current"])
        print(torch.cuda.max_memory_reserved() >> 20)
        del tensors["04a"]
        print(torch.cuda.memory_allocated() >> 20)
        tensors = {name: it for name, it in tensors.items() if name.endswith("b")}
        torch.cuda.empty_cache()
        print(torch.cuda.memory_reserved() >> 20)
        print(all(it.min() == it.max() == int(name[:2]) for name, it in tensors.items()))
    """
    lines = run_python(code, large_model, PYTORCH_ALLOC_CONF=setting)
    assert lines == [str(segments), "1152", "1096", "480", "True"]


@pytest.mark.real_gpu
def test_a_large_load_fits_into_gaps_where_no_block_does(large_model):
    code = """
        import torch
        def new(size):
            return torch.empty(size << 20, dtype=torch.uint8, device="cuda:0")
        held = []
        for _ in range(24):
            new(70)
            held += [new(58), new(12)]
        del held[::2]
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1e8) / total)
        print(len(hr.load(sys.argv[1], device="cuda:0", framework="torch")))
        print(torch.cuda.memory_stats()["num_ooms"])
    """
    assert run_python(code, large_model) == ["24", "2"]
