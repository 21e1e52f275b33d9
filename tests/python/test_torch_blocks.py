"""The blocks that PyTorch's allocator cuts a large load's tensors from."""

import numpy as np
import pytest
from machine import MIB
from processes import run_python
from references import reference_save

from headrace._frameworks.torch_blocks import blocks
from headrace._wanted import Form


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([], []),
        ([256 * MIB] * 3, [(2, 512 * MIB), (1, 256 * MIB)]),
        ([256 * MIB, 256 * MIB + 1], [(1, 256 * MIB), (1, 256 * MIB + 512)]),
        ([0, 600 * MIB, MIB, 2 * MIB], [(3, 600 * MIB), (1, 2 * MIB)]),
    ],
    ids=["none", "full", "rounded", "small and oversized"],
)
def test_blocks_keep_the_order_and_hold_just_their_large_tensors(sizes, expected):
    forms = [Form("uint8", (size,), size, "|u1") for size in sizes]
    found = list(blocks(forms))
    assert [form for run, _ in found for form in run] == forms
    assert [(len(run), size) for run, size in found] == expected


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """24 tensors of 56 MiB and a few bytes, no two of one shape."""
    model = {f"w{i:02}": np.full((56 * MIB) + i, i, np.uint8) for i in range(24)}
    return reference_save(model, tmp_path_factory.mktemp("blocks") / "m.safetensors")


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("setting", "segments"),
    [("", 3), ("max_split_size_mb:128", 24), ("backend:cudaMallocAsync", 0)],
)
def test_a_large_load_takes_few_segments_and_no_more_memory(large_model, setting, segments):
    code = """
        import torch
        tensors = hr.load(sys.argv[1], device="cuda:0", framework="torch")
        print(torch.cuda.memory_stats()["segment.large_pool.current"])
        print(torch.cuda.max_memory_reserved() <= 24 * (60 << 20))
        before = torch.cuda.memory_allocated()
        del tensors["w04"]
        print((before - torch.cuda.memory_allocated()) >> 20)
        print(all(t.min() == t.max() == int(name[1:]) for name, t in tensors.items()))
    """
    lines = run_python(code, large_model, PYTORCH_ALLOC_CONF=setting)
    assert lines == [str(segments), "True", "56", "True"]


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
        print(torch.cuda.memory_stats()["num_ooms"] > 0)
    """
    assert run_python(code, large_model) == ["24", "True"]
