"""`headrace.torch.offload`. The host takes the same steps as a GPU, so most tests run on both."""

import copy
import multiprocessing
import pickle
import threading

import offloaded
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from offloaded import LAYER, WIDTH, Stack, inputs, saved
from torch import nn

import headrace as hr
from headrace.torch import offload

on = offloaded.on
without_gradients = offloaded.without_gradients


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


def bytes_read(work):
    with hr.record() as reports:
        work()
    return sum(report.bytes for report in reports)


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


@pytest.mark.real_gpu("torch")
def test_a_recurrent_layer_is_refused_on_a_gpu(folder):
    """cuDNN takes the addresses of its weights."""
    _, module = saved(lambda: nn.ModuleList(nn.GRU(32, 32) for _ in range(3)), folder)
    with pytest.raises(hr.UnsupportedError, match="no lasting address"):  # noqa: PT012
        offload(module, folder, device="cuda:0", memory_limit=30_000)
        module[0](torch.randn(4, 2, 32, device="cuda:0"))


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


@pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*quantiz")
@pytest.mark.parametrize("kind", ["coo", "csr", "quantized"])
def test_a_tensor_that_is_built_around_a_weight_outlives_its_layer(folder, on, kind):
    def build(model):
        values = model.layers[0].weight[0].detach()
        places = torch.arange(WIDTH + 1, device=on)
        if kind == "coo":
            return torch.sparse_coo_tensor(places[None, :-1], values).to_dense
        if kind == "csr":
            return torch.sparse_csr_tensor(places, places[:-1], values).to_dense
        ones = torch.ones(WIDTH, device=on)
        return torch.quantize_per_channel(ones, values, 0 * ones, 0, torch.quint8).dequantize

    resident, module = saved(Stack, folder, on)
    with offload(module, folder, device=on, memory_limit=2 * LAYER):
        dense = build(module)
        for _ in range(2):
            module(inputs(on), order=range(1, 12))
        assert torch.equal(dense(), build(resident)())


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
def test_packed_weights_outlive_their_layer(folder, dtype):
    def quantised(model):
        return torch.ao.quantization.quantize_dynamic(model, dtype=dtype, inplace=True)

    resident, module = saved(Stack, folder, "cpu")
    x = inputs("cpu")
    with offload(module, folder, device="cpu", memory_limit=3 * LAYER):
        assert torch.equal(quantised(module)(x), quantised(resident)(x))


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_forked_child_runs_the_module(folder, is_busy):
    def keep_busy():
        while is_busy and not is_done.is_set():
            module(x)

    def check():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        torch.testing.assert_close(module(x), expected)

    (resident, module), x = saved(Stack, folder), inputs()
    with offload(module, folder, device="cpu", memory_limit=3 * LAYER):
        expected = resident(x)
        module(x)
        is_done, thread = threading.Event(), threading.Thread(target=keep_busy)
        thread.start()
        child = multiprocessing.get_context("fork").Process(target=check)
        child.start()
        is_done.set()
        thread.join()
        child.join(30)
        child.kill()
        assert child.exitcode == 0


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
