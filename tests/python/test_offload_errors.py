"""What `headrace.torch.offload` refuses, and how it meets damage and interruptions."""

import inspect
import sys

import offloaded
import pytest
import torch
from offloaded import LAYER, WIDTH, Stack, inputs, saved
from torch import nn

import headrace as hr
from headrace.torch import offload

on = offloaded.on
without_gradients = offloaded.without_gradients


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
