"""`headrace.torch.offload`. The host takes the same steps as a GPU, so most tests run on both."""

import copy
import gc
import inspect
import pickle
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import headrace as hr
from headrace.torch import offload
from headrace.torch._offload.offload import Limits, _room_for
from headrace.torch._offload.placement import place

WIDTH = 128
LAYER = 4 * WIDTH * (WIDTH + 1)
"""The bytes of a linear layer."""


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu("torch"))])
def on(request):
    return request.param


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


class Stack(nn.Module):
    """It runs its layers in any order."""

    def __init__(self, count=12, width=WIDTH):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            x = x + self.layers[index](x).tanh()
        return x


class Tangle(nn.Module):
    """It has a tie, stored buffers, and weights that only a parent uses."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WIDTH, WIDTH)
        self.convolution = nn.Conv2d(32, 32, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.stack = Stack(6)
        self.experts = nn.Parameter(torch.randn(4, WIDTH // 4, WIDTH))
        self.register_buffer("table", torch.randn(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.norm(self.embedding(tokens))
        x = self.convolution(x.view(-1, 32, 2, 2)).reshape(-1, WIDTH)
        transposed = self.stack.layers[0].weight.T
        x = self.stack(x) @ transposed + self.table[3] + self.stack.layers[4].bias
        x = torch.cat([x @ expert.t() for expert in self.experts], dim=1)
        return self.head(x.view(2, -1, WIDTH)[:, -1:])


def saved(build, path, on="cpu", **options):
    """A module with values, and one like it on the meta device."""
    torch.manual_seed(0)
    module = build().eval()
    hr.save(module, path, **options)
    with torch.device("meta"):
        empty = build().eval()
    return module.to(on), empty


def inputs(on="cpu", width=WIDTH):
    return torch.randn(3, width, device=on)


def bytes_read(work):
    with hr.record() as reports:
        work()
    return sum(report.bytes for report in reports)


def streamed_layer(module, result):
    return module.get_submodule(next(iter(result.streamed)).rpartition(".")[0])


def open_files(folder):
    links = Path("/proc/self/fd").iterdir()
    return [link for link in links if link.exists() and folder in link.resolve().parents]


@pytest.mark.parametrize("layers", [1, 2, 3, 7, 12])
@pytest.mark.parametrize("compress", [False, True])
def test_outputs_equal_the_resident_modules_under_any_limit(folder, on, layers, compress):
    resident, module = saved(Stack, folder, on, compress=compress)
    with offload(module, folder, device=on, memory_limit=layers * LAYER) as result:
        assert result.resident_bytes + result.window_bytes <= layers * LAYER
        assert result.resident_bytes + result.streamed_bytes == 12 * LAYER
        assert bool(result.streamed) == (layers < 12)
        for x in [inputs(on) for _ in range(3)]:
            assert torch.equal(module(x), resident(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("layers", [2, 6])
def test_ties_buffers_and_weights_that_a_parent_uses_stream(folder, on, mode, layers):
    resident, module = saved(Tangle, folder, on)
    tokens = torch.randint(WIDTH, (6,), device=on)
    with mode(), offload(module, folder, device=on, memory_limit=layers * LAYER):
        assert module.head.weight is module.embedding.weight
        assert module.convolution.weight.stride() == resident.convolution.weight.stride()
        for _ in range(2):
            assert torch.equal(module(tokens), resident(tokens))


@pytest.mark.parametrize("limit", [200_000, 600_000])
def test_a_fused_operator_takes_the_weights_of_several_layers(folder, on, limit):
    def build():
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, WIDTH, batch_first=True) for _ in range(3))
        return nn.Sequential(*layers)

    resident, module = saved(build, folder, on)
    x = torch.randn(2, 5, WIDTH, device=on)
    with offload(module, folder, device=on, memory_limit=limit):
        assert torch.equal(module(x), resident(x))


def test_a_recurrent_layer_streams(folder):
    def build():
        return nn.ModuleList(nn.GRU(32, 32) for _ in range(3))

    resident, module = saved(build, folder)
    x = torch.randn(4, 2, 32)
    with offload(module, folder, device="cpu", memory_limit=30_000):
        assert all(torch.equal(a(x)[0], b(x)[0]) for a, b in zip(module, resident, strict=True))


def test_any_order_gives_the_right_output(folder, on):
    resident, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=4 * LAYER)
    x = inputs(on)

    @given(st.lists(st.integers(0, 11), max_size=12))
    def check(order):
        assert torch.equal(module(x, order), resident(x, order))

    check()


def test_a_learned_order_reads_each_layer_once_and_ahead(folder, on):
    _, module = saved(Stack, folder, on)
    order, x = [7, 2, 9, 0, 11, 4, 6, 1, 10, 3, 8, 5], inputs(on)
    result = offload(module, folder, device=on, memory_limit=3 * LAYER)
    first = bytes_read(lambda: module(x, order))
    module(x, order)
    assert first > bytes_read(lambda: module(x, order)) == result.streamed_bytes
    # The next pass has been started already, so its first layer only makes room for one more.
    assert bytes_read(lambda: module(x, order[:1])) == LAYER


def test_views_outlive_their_layer(folder, on):
    resident, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=2 * LAYER)

    def views(layer):
        weight = layer.weight
        with torch.inference_mode():
            undeclared = torch.dropout(weight, 0.5, train=False), weight.type_as(weight)
            undeclared += (torch.view_as_complex(weight.view(-1, 2)).conj().imag,)
        undeclared += (weight.new_empty(0).set_(weight),)
        return [*undeclared, weight.T[5:], weight.view(torch.int32), *weight.data.chunk(2)]

    kept = views(module.layers[0])
    module(inputs(on))
    assert all(map(torch.equal, kept, views(resident.layers[0])))


def test_a_resident_weight_has_a_storage_of_its_own(folder, on):
    resident, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=12 * LAYER)
    for ours, theirs in zip(module.parameters(), resident.parameters(), strict=True):
        assert ours.untyped_storage().nbytes() == ours.nbytes
        assert torch.equal(ours.as_strided([3], [5], 7), theirs.as_strided([3], [5], 7))


def test_a_streamed_module_can_be_listed_moved_in_place_and_copied(folder, on):
    resident, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=2 * LAYER)
    assert bytes_read(lambda: repr((module.to(on).float(), module.state_dict()))) == 0
    weight, expected = module.layers[0].weight, resident.layers[0].weight
    assert (weight.device, weight.shape) == (expected.device, expected.shape)
    assert weight.tolist() == expected.tolist() == weight.detach().cpu().numpy().tolist()
    x = inputs(on)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert type(twin.layers[0].weight) is nn.Parameter
        assert torch.equal(twin(x), resident(x))


def test_a_tensor_that_is_only_shaped_like_a_weight_reads_nothing(folder, on):
    _, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=LAYER)
    bias, made = module.layers[0].bias, []
    assert bytes_read(lambda: made.extend([torch.ones_like(bias), bias.new_full([WIDTH], 1)])) == 0
    assert all(torch.equal(each, torch.ones(WIDTH, device=on)) for each in made)


def test_threads_may_share_a_module(folder, on):
    resident, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=3 * LAYER)
    x, outputs = inputs(on), []
    threads = [threading.Thread(target=lambda: outputs.append(module(x))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [torch.equal(output, resident(x)) for output in outputs] == [True] * 4


def test_ctrl_c_at_any_line_of_a_fetch_leaves_the_module_right(folder):
    resident, module = saved(lambda: Stack(5), folder)
    offload(module, folder, device="cpu", memory_limit=3 * LAYER)
    x = inputs()
    expected, usual_trace = resident(x), sys.gettrace()

    def interrupt(frame, _event, _argument):
        nonlocal lines_left
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # Its end ignores errors.
        if is_generator or not frame.f_code.co_filename.endswith(("streamer.py", "window.py")):
            return None
        if (lines_left := lines_left - 1) == 0:
            raise KeyboardInterrupt
        return interrupt

    for line in range(1, 240, 2):
        lines_left = line
        sys.settrace(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                module(x)
        finally:
            sys.settrace(usual_trace)
        assert torch.equal(module(x), expected)


def test_the_module_decides_the_type(folder, on):
    resident, module = saved(Stack, folder, on)
    offload(module.bfloat16(), folder, device=on, memory_limit=LAYER)
    x = inputs(on).bfloat16()
    assert torch.equal(module(x), resident.bfloat16()(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_autocast_keeps_no_copies_of_the_streamed_weights(folder, on, mode):
    resident, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=LAYER)
    x = inputs(on)
    with mode(), torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(resident(x), module(x))
        assert bytes_read(lambda: module(x)) == 12 * LAYER
    module.layers[0].weight.half()
    assert torch.is_autocast_cache_enabled()


def test_a_module_with_values_takes_those_of_a_pytorch_checkpoint(folder, on):
    resident, module = Stack().to(on), Stack()
    module.extra = nn.Parameter(torch.ones(WIDTH))
    torch.save({"step": 3, "model": resident.state_dict()}, folder / "run.pt")
    options = {"device": on, "memory_limit": 3 * LAYER, "prefix": "model"}
    with pytest.raises(hr.NoTensorError, match="no tensor for 'extra'"):
        offload(module, folder / "run.pt", **options)
    result = offload(module, folder / "run.pt", strict=False, **options)
    assert result.resident["extra"] == 4 * WIDTH
    x = inputs(on)
    assert torch.equal(module(x) * module.extra, resident(x))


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


def test_the_limit_for_full_speed_is_never_above_the_models_size():
    layers = [SimpleNamespace(name="", size=size) for size in (1000, 50, 50)]
    with pytest.raises(hr.ArgumentError, match=r"least 1000, or for full speed 1100\."):
        _room_for(layers, [], None, Limits(torch.device("cpu"), 999, host=0))


def test_checksums_are_checked_on_the_first_read_only(folder, on):
    _, module = saved(Stack, folder, on)
    with hr.record() as reports:
        offload(module, folder, device=on, memory_limit=6 * LAYER)
        for _ in range(3):
            module(inputs(on))
    assert sum(report.verified_bytes for report in reports) == 12 * LAYER


@pytest.mark.parametrize("compress", [False, True])
def test_a_damaged_weight_raises_on_every_pass(folder, on, compress):
    _, module = saved(Stack, folder, on, compress=compress)
    (file,) = folder.glob("model.*")
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(b"damage")
    offload(module, folder, device=on, memory_limit=3 * LAYER)
    for _ in range(2):
        with pytest.raises(hr.ChecksumError, match="layers"):
            module(inputs(on))


@pytest.mark.parametrize("change", [lambda file: file.write(b"x" * 999), lambda it: it.truncate(9)])
def test_a_file_that_changes_raises(folder, on, change):
    _, module = saved(Stack, folder, on)
    offload(module, folder, device=on, memory_limit=3 * LAYER)
    module(inputs(on))
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(LAYER)
        change(file)
    for _ in range(2):
        with pytest.raises(hr.FileChangedError, match=r"model\.safetensors"):
            module(inputs(on))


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


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.zero_(),
    "through a view": lambda layer: layer.weight.T[0].fill_(1),
    "by index": lambda layer: layer.weight.__setitem__(0, 1),
    "as out": lambda layer: torch.ones(WIDTH, out=layer.bias),
    "of data": lambda layer: setattr(layer.bias, "data", torch.ones(WIDTH)),
    "by a cast": lambda layer: layer.half(),
    "by a list": lambda layer: torch._foreach_add_([layer.weight], 1),
    "of statistics": lambda layer: nn.functional.batch_norm(
        inputs(), layer.bias.data, layer.bias.data, training=True
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_streamed_weight_is_refused(folder, write, mode):
    resident, module = saved(Stack, folder)
    offload(module, folder, device="cpu", memory_limit=LAYER)
    with mode(), pytest.raises(hr.UnsupportedError, match=r"change the streamed weight 'layers\.2"):
        WRITES[write](module.layers[2])
    x = inputs()
    assert torch.equal(module(x), resident(x))


def test_a_streamed_weight_gives_no_address(folder):
    _, module = saved(Stack, folder)
    offload(module, folder, device="cpu", memory_limit=LAYER)
    with pytest.raises(hr.UnsupportedError, match="no lasting address"):
        module.layers[0].weight.data_ptr()
    other = torch.zeros(WIDTH)
    other.data = module.layers[0].bias
    with pytest.raises(RuntimeError, match="no lasting address"):
        other.sum()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_backward_pass_is_refused(folder, on, is_frozen):
    _, module = saved(Stack, folder, on)
    offload(module.requires_grad_(not is_frozen), folder, device=on, memory_limit=LAYER)
    with torch.enable_grad(), pytest.raises(hr.UnsupportedError, match="backward pass"):
        module(inputs(on).requires_grad_(is_frozen), [0]).sum().backward()


def with_buffer(module):
    module.register_buffer("mask", torch.ones(3, device="meta"), persistent=False)


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (id, {"memory_limit": LAYER - 1}, hr.ArgumentError, f"'layers.0', takes {LAYER} bytes"),
        (id, {"memory_limit": "much"}, hr.ArgumentError, "much"),
        (id, {"host_limit": -1}, hr.ArgumentError, "host_limit"),
        (id, {"device": "meta"}, hr.ArgumentError, "meta"),
        (with_buffer, {}, hr.ArgumentError, "'mask' is on the meta device, and no file holds it"),
        (lambda it: setattr(it, "scale", it.layers[0].bias * 2), {}, hr.ArgumentError, "'scale'"),
        (lambda it: it.layers.pop(11), {}, hr.ArgumentError, "no place for 'layers.11"),
        (lambda it: it.layers.append(nn.Linear(1, 1)), {}, hr.NoTensorError, "'layers.12.weight'"),
        (lambda it: it.layers.insert(0, nn.Linear(1, 1)), {}, hr.ArgumentError, r"\(1, 1\) in the"),
        (lambda it: it.to(torch.float8_e5m2), {}, hr.ArgumentError, "float32 in the file"),
    ],
)
def test_a_refused_module_stays_as_it_was(folder, change, options, error, message):
    _, module = saved(Stack, folder)
    change(module)
    before = list(map(id, module.parameters()))
    with pytest.raises(error, match=message):
        offload(module, folder, **{"device": "cpu", "memory_limit": 3 * LAYER} | options)
    assert list(map(id, module.parameters())) == before


def test_a_module_without_weights_is_refused(folder):
    saved(Stack, folder)
    with pytest.raises(hr.ArgumentError, match="none of its weights"):
        offload(nn.ReLU(), folder, device="cpu", memory_limit=LAYER, strict=False)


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
