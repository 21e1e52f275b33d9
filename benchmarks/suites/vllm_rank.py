"""One of eight ranks' load of a Llama, as vLLM makes it. The suite does not need vLLM itself.

`load_weights` makes the copies that vLLM's Llama makes, which a test proves against vLLM. The peer
runs it on mapped tensors, as vLLM's loader does. Headrace runs it under the plan of its loader.
"""

import importlib
import math
import shutil
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from harness.bench import Bench, Job, summarise
from harness.synthetic import Shape, Tensors
from harness.timing import timed
from harness.worker import Values

RANK, RANKS = 3, 8
HEADS, KEY_HEADS = 32, 8

Weights = Iterator[tuple[str, torch.Tensor]]


class Weight(NamedTuple):
    shape: Shape
    axis: int | None
    """The one that the ranks divide."""
    parameter: str
    row: int
    """Where a rank's part starts in the parameter, which may join several weights."""

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.axis is None:
            return tensor
        length = self.shape[self.axis] // RANKS
        return tensor.narrow(self.axis, RANK * length, length)


@dataclass(frozen=True)
class Llama:
    """By default, Llama 3 8B, which takes 16 GB."""

    folder: Path
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    words: int = 128256

    def weights(self) -> dict[str, Weight]:
        width, keys = self.width, self.width // HEADS * KEY_HEADS
        weights = {}

        def add(start: str, joined: str, axis: int | None, **shapes: Shape) -> None:
            row = 0
            for name, shape in shapes.items():
                parameter = f"{start}{joined or name}.weight"
                weights[f"{start}{name}.weight"] = Weight(shape, axis, parameter, row)
                row += shape[0] // RANKS if joined else 0

        add("", "", 0, lm_head=(self.words, width))
        add("model.", "", 0, embed_tokens=(self.words, width))
        add("model.", "", None, norm=(width,))
        for layer in (f"model.layers.{number}." for number in range(self.layers)):
            square, narrow, tall = (width, width), (keys, width), (self.hidden, width)
            add(layer, "", None, input_layernorm=(width,), post_attention_layernorm=(width,))
            add(f"{layer}self_attn.", "qkv_proj", 0, q_proj=square, k_proj=narrow, v_proj=narrow)
            add(f"{layer}self_attn.", "", 1, o_proj=square)
            add(f"{layer}mlp.", "gate_up_proj", 0, gate_proj=tall, up_proj=tall)
            add(f"{layer}mlp.", "", 1, down_proj=(width, self.hidden))
        return weights

    def tensors(self, device: str) -> Weights:
        for name, weight in self.weights().items():
            generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
            tensor = torch.empty(weight.shape, dtype=torch.bfloat16, device=device)
            yield name, tensor.normal_(generator=generator)

    def parameters(self, device: str) -> Tensors:
        """Those of the rank, cleared."""
        shapes = {}
        for weight in self.weights().values():
            rows, *rest = (
                length // RANKS if axis == weight.axis else length
                for axis, length in enumerate(weight.shape)
            )
            shapes[weight.parameter] = (weight.row + rows, *rest)
        zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        return {name: zeros(shape) for name, shape in shapes.items()}

    def load_weights(self, parameters: Tensors, stored: Weights) -> None:
        weights = self.weights()
        for name, tensor in stored:
            weight = weights[name]
            part = weight.part_of(tensor)
            place = parameters[weight.parameter].data.narrow(0, weight.row, part.shape[0])
            assert place.shape == part.shape
            place.copy_(part)
            if weight.shape[0] == self.words:  # vLLM clears the padding of the vocabulary.
                parameters[weight.parameter][part.shape[0] :].data.fill_(0)

    def files(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.safetensors")))


Loader = Callable[[Llama, Tensors], None]


def mapped_tensors(model: Llama) -> Weights:
    for path in model.files():
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def narrow_and_copy(threads: int, model: Llama, parameters: Tensors) -> None:
    torch.set_num_threads(threads)  # PyTorch gathers a slice of columns on the host.
    model.load_weights(parameters, mapped_tensors(model))


def headrace(model: Llama, parameters: Tensors) -> None:
    from headrace.vllm._plan import Plan

    with Plan(may_wait=True) as plan:
        opened = plan.open(model.files() or str(model.folder))
        if opened.format == "hrz":
            stored = plan.unread(opened, sorted(opened.tensors))
        else:
            stored = plan.mapped(opened, mapped_tensors(model))
        model.load_weights(parameters, stored)


def load(loader: Loader, model: Llama, device: str) -> Values:
    import headrace as hr

    importlib.import_module("headrace.vllm._plan")  # vLLM imports it as it starts.

    parameters = model.parameters(device)
    size = sum(parameter.nbytes for parameter in parameters.values())
    with hr.record() as reports, timed(size, device) as values:
        loader(model, parameters)
    values["moved_bytes"] = sum(sum(report.routes.values()) for report in reports)
    expected = model.parameters(device)
    model.load_weights(expected, model.tensors(device))
    for name, parameter in parameters.items():
        if not torch.equal(parameter.view(torch.int16), expected[name].view(torch.int16)):
            raise ValueError(f"wrong bytes in {name}")
    return values


def create(model: Llama, device: str, compress: bool) -> Values:
    import headrace as hr

    model.folder.mkdir(exist_ok=True)
    hr.save(dict(model.tensors(device)), model.folder, max_shard_size="5GB", compress=compress)
    return load(headrace, model, device)  # The first read of a new file is slower than the rest.


def first_load(bench: Bench) -> None:
    def scaled(length: int) -> int:
        return math.ceil(length * math.sqrt(bench.scale) / 64) * 64

    full = Llama(bench.tmpfs / "llama")
    model = Llama(full.folder, full.layers, *map(scaled, (full.width, full.hidden, full.words)))

    def job(name: str, loader: Loader) -> Job:
        return Job(name, partial(load, loader, model, bench.device))

    def measure(compress: bool, rounds: int, *jobs: Job) -> None:
        bench.run_and_stop(
            Job("create", partial(create, model, bench.device, compress), timeout=90)
        )
        turns = [[bench.run_and_stop(it) for it in jobs] for _ in range(bench.rounds(rounds))]
        for each, runs in zip(jobs, zip(*turns, strict=True), strict=True):
            bench.add_row(each.name, summarise(list(runs)))
        shutil.rmtree(model.folder)

    ours = job("headrace", headrace)
    peers = [
        job(f"narrow and copy, threads={count}", partial(narrow_and_copy, count))
        for count in sorted({1, torch.get_num_threads()})
    ]
    measure(False, 3, ours, *peers)
    moved, own = (bench.value(ours, key=key) for key in ("moved_bytes", "bytes"))
    bench.ratio("bytes moved / the rank's own", moved, own, target="<= 1.05")
    bench.speedup("headrace / narrow and copy", ours, *peers, target=">= 3")

    compressed = job("headrace, compressed", headrace)
    measure(True, 1, compressed)
    bench.ratio("compressed: bytes moved / own", bench.value(compressed, key="moved_bytes"), own)
