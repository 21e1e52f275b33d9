"""The limits of `headrace.torch.offload`: which weights stream, and what it holds and frees."""

import gc
from pathlib import Path
from types import SimpleNamespace

import offloaded
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from offloaded import LAYER, WIDTH, Stack, inputs, saved
from torch import nn

import headrace as hr
from headrace.torch import offload
from headrace.torch._offload.offload import Limits, _room_for
from headrace.torch._offload.placement import place

on = offloaded.on
without_gradients = offloaded.without_gradients


def streamed_layer(module, result):
    return module.get_submodule(next(iter(result.streamed)).rpartition(".")[0])


def open_files(folder):
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if link.exists() and folder in link.resolve().parents]


@given(st.lists(st.integers(0, 2000), min_size=1, max_size=40), st.integers(0, 30_000))
def test_a_placement_fills_the_limit_and_never_passes_it(sizes, extra):
    limit = max(sizes) + extra
    resident, window = place(sizes, limit)
    streamed = [size for index, size in enumerate(sizes) if index not in resident]
    free = limit - window - sum(sizes[index] for index in resident)
    assert 0 <= free < min(streamed, default=limit + 1)
    assert window >= max(streamed, default=0)


def test_resident_layers_are_spread_and_outsized_ones_stay():
    gib = 1 << 30
    resident, window = place([4 * gib, *[gib] * 40, 4 * gib], 21 * gib)
    assert {0, 41} <= resident
    assert window < 3 * gib
    assert [len(resident & set(range(start, start + 8))) for start in range(1, 41, 8)] == [2] * 5


@pytest.mark.parametrize(
    ("form", "limit", "room"),
    [("safetensors", 2900, 2900 - 96), ("hrz", 2900, 2900 - 96 - 256), ("hrz", 2400, 2300)],
)
def test_a_gpus_limit_leaves_room_for_the_engine_beside_large_embeddings(form, limit, room):
    layers = [SimpleNamespace(size=mib << 20) for mib in (1000, *[100] * 60, 1000)]
    limits = Limits(torch.device("cuda:0"), limit << 20, host=0)
    assert _room_for(layers, [], SimpleNamespace(format=lambda: form), limits) == room << 20


def test_what_is_beyond_the_host_limit_is_read_past_the_cache(tmp_path, on):
    resident, module = saved(Stack, tmp_path, on)
    result = offload(module, tmp_path, device=on, memory_limit=3 * LAYER, host_limit=4 * LAYER)
    assert (result.cached_bytes, result.uncached_bytes) == (4 * LAYER, 8 * LAYER)
    assert result.limited_by is None
    x = inputs(on)
    with hr.record():  # Its end waits for the reads ahead.
        module(x)
    with hr.record() as reports:
        assert torch.equal(module(x), resident(x))
    assert sum(report.cached_bytes for report in reports) == 4 * LAYER
    assert result.pinned_bytes == (0 if on == "cpu" else 4 * LAYER)
    assert "uncached    528 kB" in str(result)


def test_offloads_share_the_default_host_limit(folder, monkeypatch):
    gc.collect()
    monkeypatch.setattr(hr._core, "available_memory", lambda: (24 + 1) * LAYER)
    modules = [saved(Stack, folder)[1] for _ in range(3)]
    first, second = (offload(it, folder, device="cpu", memory_limit=LAYER) for it in modules[:2])
    first.close()
    third = offload(modules[2], folder, device="cpu", memory_limit=LAYER)
    assert [it.cached_bytes // LAYER for it in (first, second, third)] == [12, 4, 12]


def test_the_limit_of_a_pass_is_the_cause_of_its_stalls(monkeypatch):
    from headrace.torch._offload import stalls

    def limit_of(*uses):
        clock = [0.0]
        monkeypatch.setattr(stalls.time, "perf_counter", lambda: clock[0])
        watch = stalls.Stalls(len(uses))
        for working, stalled, cause in uses:
            clock[0] += working + stalled
            watch.note(stalled, cause)
        return watch.limit()

    assert limit_of((1, 0, "bus"), (1, 0.1, "disk"), (1, 0, "bus")) == "compute"
    assert limit_of((600, 1, "bus"), (1, 1, "bus"), (1, 1, "disk")) == "bus"
    assert limit_of((1, 1, "bus"), (1, 1, "bus"), (1, 9, "disk")) == "disk"


def test_closing_frees_all_and_the_module_can_be_offloaded_again(folder, on):
    resident, module = saved(Stack, folder, on)
    x = inputs(on)
    for _ in range(2):
        with offload(module, folder, device=on, memory_limit=6 * LAYER) as result:
            assert torch.equal(module(x), resident(x))
            kept = streamed_layer(module, result).weight
            with pytest.raises(hr.ArgumentError, match="offloaded already"):
                offload(module, folder, device=on, memory_limit=LAYER)
            assert open_files(folder)
        assert not open_files(folder)
        assert all(parameter.is_meta for parameter in module.parameters())
        with pytest.raises(hr.ArgumentError, match="closed"):
            kept.sum()
    result.close()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("assign", [False, True])
def test_a_closed_module_raises_until_it_has_values_again(folder, mode, assign):
    resident, module = saved(lambda: nn.Linear(WIDTH, WIDTH, bias=False), folder)
    x, state = inputs(), resident.state_dict()
    with mode():
        offload(module, folder, device="cpu", memory_limit=LAYER).close()
        with pytest.raises(hr.ArgumentError, match="closed"):
            module(x)
        assert module.state_dict().keys() == state.keys()
    if not assign:
        module.double().to_empty(device="cpu").float()
    module.load_state_dict(state, assign=assign)
    assert torch.equal(module(x), resident(x))


def test_dropping_the_module_frees_all_without_the_garbage_collector(folder, on):
    _, module = saved(Stack, folder, on)
    gc.disable()
    try:
        offload(module, folder, device=on, memory_limit=3 * LAYER)
        module(inputs(on))
        del module
        assert not open_files(folder)
    finally:
        gc.enable()


@pytest.mark.real_gpu("torch")
@pytest.mark.parametrize("compress", [False, True])
def test_reads_wait_for_slow_kernels_on_any_stream_and_keep_to_the_limit(folder, compress):
    resident, module = saved(lambda: Stack(32, 2048), folder, "cuda:0", compress=compress)
    x, limit = inputs("cuda:0", 2048), (480 if compress else 256) << 20
    expected = resident(x)
    before = torch.cuda.memory_allocated()
    result = offload(module, folder, device="cuda:0", memory_limit=limit)
    assert torch.cuda.memory_allocated() - before <= limit
    assert 0 < result.resident_bytes < result.streamed_bytes
    for layer in module.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(5_000_000))
    torch.cuda.synchronize()
    outputs = []
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            outputs.append(module(x))
    with hr.record() as reports:
        outputs.append(module(x))
    assert [torch.equal(output, expected) for output in outputs] == [True] * 4
    assert {route for report in reports for route in report.routes} == {"pinned"}
    assert result.limited_by == "compute"
    graph = torch.cuda.graph(torch.cuda.CUDAGraph())
    with pytest.raises(hr.UnsupportedError, match="CUDA graph"), graph:
        module(x)
    held = torch.cuda.memory_allocated()
    result.close()
    assert held - torch.cuda.memory_allocated() >= result.resident_bytes + result.window_bytes


def test_the_limit_for_full_speed_is_never_above_the_models_size():
    layers = [SimpleNamespace(name="", size=size) for size in (1000, 50, 50)]
    with pytest.raises(hr.ArgumentError, match=r"least 1000, or for full speed 1100\."):
        _room_for(layers, [], None, Limits(torch.device("cpu"), 999, host=0))
