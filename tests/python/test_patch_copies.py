"""`Module.to` and `load_state_dict` under `hr.patch()`, beside the same calls without it.

Without a GPU, "cpu:0" stands in for one: PyTorch copies a tensor that is sent there.
"""

import collections
import contextlib
import ctypes
import gc
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
from machine import GPU
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import headrace as hr
from headrace._patch import copy_queue, module_copies, tally
from headrace._patch.fast_copies import fast_copies

WIDTH = 1024
MATRIX = 4 * WIDTH * WIDTH


@pytest.fixture(params=["cpu:0", pytest.param(GPU, marks=pytest.mark.real_gpu)])
def there(request, monkeypatch):
    monkeypatch.setattr(module_copies, "_WORTH_STARTING", MATRIX)
    monkeypatch.setattr(module_copies, "_WORTH_QUEUING", MATRIX // 64)
    monkeypatch.setattr(copy_queue, "_FIRST_BATCH", 2 * MATRIX)
    monkeypatch.setattr(copy_queue, "SMALL", MATRIX // 2)
    if request.param != GPU:
        monkeypatch.setattr(module_copies, "crosses_pcie", lambda *types: types == ("cpu", "cpu"))
    tally.take()
    return request.param


on_gpu = pytest.mark.parametrize("there", [GPU], indirect=True)


def noise(*shape, seed):
    """Any bits at all, so NaN of every kind too."""
    words = np.random.default_rng(seed).integers(-(2**31), 2**31, shape, dtype="int32")
    return torch.from_numpy(words.view("float32")).clone()


def model(seed=0):
    with torch.device("meta"):
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        net = nn.Sequential(*layers, nn.BatchNorm1d(7), nn.Conv2d(3, 5, 3))
    state = {
        name: noise(*it.shape, seed=(seed, i)) if it.ndim else torch.tensor(seed)
        for i, (name, it) in enumerate(net.state_dict().items())
    }
    net.load_state_dict(state, assign=True)
    return net


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().cpu().contiguous()
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def describe(tensor):
    if tensor is None:
        return None
    strides = tensor.stride() if tensor.layout == torch.strided else None
    version = None if tensor.is_inference() else tensor._version
    flags = tensor.requires_grad, version, strides and tensor.is_pinned()
    return type(tensor), tensor.device, tensor.dtype, tensor.shape, strides, flags, bits(tensor)


def outcome(net):
    parameters = dict(net.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(net.named_buffers(remove_duplicate=False))
    tensors |= {f"{name}.grad": it.grad for name, it in parameters.items()}
    ties = collections.defaultdict(list)
    for name, tensor in tensors.items():
        if tensor is not None and tensor.layout == torch.strided:
            ties[tensor.untyped_storage().data_ptr()].append(name)
    return {name: describe(it) for name, it in tensors.items()}, list(ties.values())


def compare(make, act, look=outcome):
    """Requires the same outcome with and without the patch. Returns each transfer's bytes."""
    plain, patched = make(), make()
    expected = act(plain)
    with hr.patch(), hr.record() as reports:
        found = act(patched)
        seen = look(patched)
    assert (seen == look(plain)) is True  # pytest would take minutes to explain a difference.
    assert (found is patched) if expected is plain else (found == expected)
    return [report.bytes for report in reports]


def size_of(net):
    return sum(tensor.nbytes for tensor in net.state_dict().values())


def test_a_module_moves_in_a_few_large_transfers_which_the_tally_counts(there):
    moved = compare(model, lambda net: net.to(there))
    assert (len(moved), sum(moved)) == (2, size_of(model()))
    sped_up, not_sped_up = tally.take()
    assert (sped_up["module.to"][0], not_sped_up) == (sum(moved), [])


def with_gradients():
    net = model()
    for seed, parameter in enumerate(net.parameters()):
        parameter.grad = noise(*parameter.shape, seed=seed)
    return net


def with_odd_tensors():
    net = model()
    net[1].weight = nn.Parameter(net[1].weight.detach().t(), requires_grad=False)
    whole = noise(3, WIDTH, WIDTH, seed=9)
    odd = {
        "first": whole[0],
        "overlapping": whole[:2],
        "gaps": whole[:, :, ::2],
        "expanded": whole[0, 0].expand(WIDTH, WIDTH),
        "empty": whole[:0],
        "mask": whole[0] > 0,
        "sparse": torch.eye(3).to_sparse(),
        "conjugate": torch.arange(4.0).mul(1j).conj(),
        "tracked": torch.ones(3, requires_grad=True),
    }
    for name, tensor in odd.items():
        net[2].register_buffer(name, tensor)
    return net


class Marked(nn.Parameter):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs).flip(0)


def with_subclass():
    net = model()
    net[1].weight = Marked(net[1].weight.detach())
    return net


def with_rnn():
    torch.manual_seed(0)
    return nn.ModuleList([model(), nn.LSTM(32, 32)])


def with_parametrization():
    net = model()
    nn.utils.parametrize.register_parametrization(net[0], "weight", nn.Identity())
    return net


def with_a_list_called_modules():
    net = model()
    net.modules = list(net)
    return net


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    ("make", "reasons"),
    [
        (with_gradients, []),
        (with_odd_tensors, ["some tensors are strided"]),
        (with_subclass, ["some tensors are of a subclass"]),
        (with_rnn, []),
        (with_parametrization, []),
        (with_a_list_called_modules, []),
    ],
)
def test_any_module_moves_as_it_does_without_the_patch(there, make, reasons):
    assert sum(compare(make, lambda net: net.to(there))) >= 2 * MATRIX
    assert tally.take()[1] == [("module.to", why) for why in reasons]
    if there == GPU:
        assert sum(compare(lambda: make().to(GPU), lambda net: net.to("cpu"))) >= 2 * MATRIX


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        {"dtype": torch.float64},
        {"memory_format": torch.channels_last},
    ],
    ids=str,
)
def test_casts_and_layouts_are_pytorchs_own(there, options):
    assert compare(model, lambda net: net.to(there, **options))
    if there == GPU:
        assert compare(model, lambda net: net.to(GPU, non_blocking=True, **options))
        assert compare(lambda: model().to(GPU), lambda net: net.to("cpu", **options))


@contextlib.contextmanager
def future(name):
    setter = getattr(torch.__future__, f"set_{name}_module_params_on_conversion")
    setter(True)
    try:
        yield
    finally:
        setter(False)


@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: future("swap"),
        lambda: future("overwrite"),
    ],
    ids=["inference", "default device", "swap", "overwrite"],
)
def test_pytorchs_settings_hold(there, setting):
    def move(net):
        with setting():
            return net.to(there)

    assert sum(compare(with_gradients, move)) >= 6 * MATRIX


def test_a_mode_of_the_programs_sees_every_copy(there):
    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen["functions"] += func is torch.Tensor.to
            return func(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen["operators"] += func is torch.ops.aten._to_copy.default
            return func(*args, **(kwargs or {}))

    seen = collections.Counter()
    for mode in (Functions, Operators):
        net = model()
        with hr.patch(), mode():
            net.to(there)
    assert seen == dict.fromkeys(("functions", "operators"), len(net.state_dict()))
    assert tally.take() == ({}, [("module.to", "the program traces PyTorch's calls")])


def raw_bytes(tensor):
    """Returns a function that reads the tensor's memory behind PyTorch's back."""
    address, size = tensor.data_ptr(), tensor.nbytes
    if tensor.is_cpu:
        return lambda: ctypes.string_at(address, size)
    array = tensor.detach().view(torch.uint8).__cuda_array_interface__
    memory = type("Memory", (), {"__cuda_array_interface__": array})()
    return lambda: hr.to_device(memory, "cpu").tobytes()


def test_a_hook_finds_the_bytes_in_place_however_it_looks(there):
    net, state, seen = model().to(there), model(1).state_dict(), []
    read = raw_bytes(net[0].weight)
    net[0].register_load_state_dict_post_hook(lambda *_: seen.append(read()))
    with hr.patch(), hr.record() as reports:
        net.load_state_dict(state)
    assert (seen == [bits(state["0.weight"])]) is True
    assert [report.bytes for report in reports] == [MATRIX] * 3


@pytest.mark.parametrize(
    ("act", "why"),
    [
        (lambda it, there: it.to(there, torch.int32), "some casts are not between floating types"),
        (lambda it, there: it.requires_grad_().to(there), "autograd records some copies"),
        (lambda it, there: it.mul(1j).conj().to(there), "some tensors are not plain arrays"),
    ],
)
def test_a_copy_that_is_left_to_pytorch_is_tallied_with_the_reason(there, act, why):
    expected = act(torch.ones(WIDTH, WIDTH), there)
    with fast_copies("test"):
        found = act(torch.ones(WIDTH, WIDTH), there)
    assert (describe(found) == describe(expected)) is True
    assert tally.take() == ({}, [("test", why)])


def test_any_use_of_a_tensor_waits_for_a_batch(there):
    source = noise(WIDTH, WIDTH, seed=0)
    with hr.record() as reports, fast_copies("test", batched=True):
        moved = source.to(there)
        assert not reports
        assert (bits(moved) == bits(source)) is True
        assert reports[0].bytes == MATRIX


def tied():
    net = model()
    net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("make", [model, tied])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_loads_as_it_does_without_the_patch(there, make, dtype):
    state = model(1).state_dict()
    moved = compare(lambda: make().to(there, dtype), lambda net: net.load_state_dict(state))
    assert sum(moved) >= 3 * WIDTH * WIDTH * dtype.itemsize


def test_a_state_loads_in_a_few_large_transfers(there):
    state = model(1).state_dict()
    moved = compare(lambda: model().to(there), lambda net: net.load_state_dict(state))
    assert (len(moved), sum(moved)) == (2, size_of(model()))
    assert tally.take()[0]["load_state_dict"][0] == sum(moved)


def test_a_wrong_state_gives_pytorchs_error_and_loads_the_rest(there):
    state = model(1).state_dict()
    state |= {"1.bias": torch.ones(1), "2.bias": "text", "extra": state.pop("0.bias")}

    def load(net):
        with pytest.raises(RuntimeError) as error:
            net.load_state_dict(state)
        return str(error.value)

    assert sum(compare(lambda: model().to(there), load)) >= 3 * MATRIX


def test_assigning_a_state_copies_nothing(there):
    state = model(1).state_dict()
    assert not compare(
        lambda: model().to(there), lambda net: net.load_state_dict(state, True, True)
    )


def test_an_optimizer_resumes_as_it_does_without_the_patch(there):
    def make():
        net = model().to(there)
        net.optimizer = torch.optim.Adam(net.parameters())
        return net

    def look(net):
        states = net.optimizer.state.values()
        return [{key: describe(value) for key, value in state.items()} for state in states]

    saved = make().optimizer.state_dict()
    for index, it in enumerate(model().parameters()):
        moments = {key: noise(*it.shape, seed=len(key)) for key in ("exp_avg", "exp_avg_sq")}
        # With no GPU, only a cast makes PyTorch copy the state.
        moments = {key: it if there == GPU else it.double() for key, it in moments.items()}
        saved["state"][index] = {"step": torch.tensor(3.0), **moments}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
        moved = compare(make, lambda net: net.optimizer.load_state_dict(saved), look)
    assert sum(moved) >= 6 * MATRIX


def test_after_an_error_the_tensors_that_moved_hold_their_values(there):
    def make():
        return model().append(nn.Linear(1, 1, device="meta"))

    def move(net):
        with pytest.raises(NotImplementedError, match="to_empty"):
            net.to(there)

    assert compare(make, move, lambda net: outcome(net[:-1]))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), hr.DeviceError("no staging memory")])
def test_no_weight_is_lost_to_ctrl_c_or_to_a_failed_transfer(there, monkeypatch, error):
    class Failing:
        """Moves nothing."""

        errors = [error]  # noqa: RUF012

        def __init__(self, core):
            pass

        def wait(self):
            raise self.errors.pop() if self.errors else hr.CancelledError("cancelled")

    monkeypatch.setattr(copy_queue, "Transfer", Failing)
    monkeypatch.setattr(hr._core.Engine, "copy", lambda *_: None)
    net = model(2)
    expected = pytest.raises(type(error)) if type(error) is KeyboardInterrupt else None
    with hr.patch(), expected or contextlib.nullcontext():
        net.to(there)
    assert (outcome(net) == outcome(model(2).to(there))) is True
    assert not Failing.errors


def test_the_old_tensors_are_freed_but_not_by_the_caller(there):
    net, array, freed_by = model(), np.ones((WIDTH, WIDTH), "float32"), []
    net[0].weight.data = torch.from_numpy(array)
    weakref.finalize(array, lambda: freed_by.append(threading.current_thread().name))
    del array
    with hr.patch():
        net.to(there)
    copy_queue._releaser.wait()
    assert freed_by == ["headrace-release"]


def test_small_modules_many_small_tensors_and_single_ones_are_left_to_pytorch(there):
    with hr.patch(), hr.record() as reports:
        nn.Linear(100, 100).to(there)
        nn.ParameterList(torch.ones(WIDTH, 16) for _ in range(128)).to(there)
        model()[0].weight.to(there)
        assert "to" not in vars(torch.Tensor)
    assert not reports
    assert tally.take() == ({}, [])


@pytest.mark.real_gpu
@on_gpu
def test_cuda_and_cpu_keep_ties_and_the_batch(there):
    size = size_of(model()) - MATRIX
    for move in (lambda net: net.cuda(), lambda net: net.cuda(0), lambda net: net.to("cuda")):
        assert sum(compare(tied, move)) == size
    assert sum(compare(lambda: tied().cuda(), lambda net: net.cpu())) == size


@pytest.mark.real_gpu
@on_gpu
def test_pinned_memory_is_left_to_pytorch(there):
    def to_pinned(net):
        net.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return net

    assert not compare(lambda: model().cuda(), to_pinned)
    assert not compare(lambda: to_pinned(model().cuda()), lambda net: net.cuda())


@pytest.mark.real_gpu
@on_gpu
def test_a_move_follows_the_current_stream(there):
    def change_and_move(net):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            net[0].weight.data.fill_(1)
            return net.cpu()

    assert compare(lambda: model().cuda(), change_and_move)


@pytest.mark.real_gpu
@on_gpu
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float64, "non_blocking": True}], ids=str)
def test_a_move_takes_no_more_of_pytorchs_gpu_memory(there, options):
    peaks = []
    for setting in (contextlib.nullcontext, hr.patch):
        gc.collect()
        torch.cuda.empty_cache()  # A cached block that is a little too large would count in full.
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with setting():
            model().to(GPU, **options)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= peaks[0]
