"""The weight codec alone: its kernels beside nvCOMP's ANS, and on the host beside ZipNN."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from harness import native
from harness.bench import GIB, KIB, MIB, Bench, Job, Peer
from harness.synthetic import Tensors
from harness.worker import Values, on_cpus
from suites import nvcomp_trials, zipnn_trials
from suites.nvcomp_trials import Settings

ROUNDS = 5
RATIO = "compression_ratio"
SMOL_LM, DISTIL_GPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

Weights = Callable[[], Tensors]


def public_weights(repository: str, scale: float) -> Tensors:
    """GPT-2's attention masks have four axes. They are no weights, and would flatter a ratio."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(repository, "model.safetensors"))
    return {name: t[: math.ceil(len(t) * scale)] for name, t in tensors.items() if t.ndim in (1, 2)}


def float8_weights(repository: str, scale: float) -> Tensors:
    """The matrices, each scaled so that its largest number is the type's."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    return {
        name: (it.float() * (largest / float(it.abs().max()))).to(torch.float8_e4m3fn)
        for name, it in public_weights(repository, scale).items()
        if it.ndim == 2
    }


def noise(size: int) -> Tensors:
    random = torch.Generator().manual_seed(0)
    content = torch.randint(256, (size,), dtype=torch.uint8, generator=random)
    return {"noise": content.view(torch.bfloat16)}


def compress(weights: Weights, folder: Path) -> Values:
    """The file's header and its table of blocks count against the ratio."""
    import headrace as hr

    tensors = weights()
    hr.save(tensors, folder, compress=True)
    loaded = hr.load(folder, device="cpu", framework="torch")
    for name, tensor in tensors.items():
        if not torch.equal(loaded[name].view(torch.uint8), tensor.view(torch.uint8)):
            raise ValueError(f"wrong bytes in {name}")
    size = sum(tensor.nbytes for tensor in tensors.values())
    return {"bytes": size, RATIO: size / sum(file.stat().st_size for file in folder.iterdir())}


def _ratio_beside_zipnn(bench: Bench, kind: str, weights: Weights) -> float:
    ours = Job(f"{kind}, headrace", partial(compress, weights, bench.tmpfs / kind), timeout=120)
    theirs = Peer(f"{kind}, zipnn", partial(zipnn_trials.compress, weights), "zipnn", 120)
    bench.in_turns({ours: 1, theirs: 1})
    ratio = bench.value(ours, key=RATIO)
    bench.ratio(f"{kind}, ratio / ZipNN's", ratio, bench.value(theirs, key=RATIO))
    return ratio


def ratios(bench: Bench) -> None:
    for kind, weights, target in (
        ("bfloat16", partial(public_weights, SMOL_LM, bench.scale), ">= 1.48"),
        ("float32", partial(public_weights, DISTIL_GPT, bench.scale), ">= 1.18"),
        ("float8", partial(float8_weights, SMOL_LM, bench.scale), ">= 1.18"),
    ):
        bench.ratio(f"{kind}, plain / stored", _ratio_beside_zipnn(bench, kind, weights), 1, target)
    ratio = _ratio_beside_zipnn(bench, "noise", partial(noise, _scaled(bench, 64 * MIB)))
    bench.ratio("noise, stored / plain", 1, ratio, "<= 1.005")


def write_numbers(path: Path, size: int, device: str) -> Values:
    import headrace as hr

    with hr.File(path, "w") as file:
        file.write(nvcomp_trials.normal_numbers(size, device))
    return {}


def _scaled(bench: Bench, size: int) -> int:
    return math.ceil(size * bench.scale / MIB) * MIB


@cache
def _numbers(bench: Bench, size: int, device: str) -> Path:
    path = bench.tmpfs / f"{size}.bf16"
    bench.run(Job("create", partial(write_numbers, path, size, device), "writer", 60))
    return path


def one_core(bench: Bench) -> None:
    """Headrace decodes into memory that exists, so ZipNN's best is with a heap that does too."""
    path = _numbers(bench, _scaled(bench, 256 * MIB), "cpu")
    decode = partial(native.ask, native.command_for(bench, path, "cpu"), "decode")
    ours = Job("headrace", partial(on_cpus, 1, decode), timeout=60)

    def zipnn(piece_mib: int, heap: str) -> Job:
        trial = partial(zipnn_trials.decode, path, piece_mib * MIB, heap == "touched")
        return Peer(f"zipnn pieces={piece_mib}MiB heap={heap}", partial(on_cpus, 1, trial), heap)

    touched, new = [zipnn(mib, "touched") for mib in (1, 4, 32)], zipnn(4, "new")
    bench.in_turns(dict.fromkeys([ours, *touched, new], ROUNDS))
    bench.speedup("decode / ZipNN at its best", ours, *touched, new, target=">= 1.5")
    bench.speedup("decode / ZipNN with its page faults", ours, new)


def _nvcomps_best(bench: Bench, way: str, size: int) -> Settings:
    """The fastest settings of a sweep. Its runs do not count, so luck in it gains nothing."""

    def seconds(settings: Settings) -> float:
        trial = partial(nvcomp_trials.batched, way, size, bench.device, settings)
        return bench.try_run(Peer(f"{way} {settings}", trial, "nvcomp")).get("seconds", math.inf)

    shapes = ((64, 4), (64, 8), (128, 4), (128, 8), (256, 8), (256, 16), (512, 8), (1024, 16))
    best = min((Settings(kib * KIB, sub_chunks) for kib, sub_chunks in shapes), key=seconds)
    samplings = (0, 2, 4) if way == "encode" else (0,)
    return min((best._replace(histogram_reduction=it) for it in samplings), key=seconds)


def kernels(bench: Bench) -> None:
    """Headrace computes and checks its checksums. nvCOMP's batched calls have none."""
    if not bench.has_gpu:
        return
    size = _scaled(bench, 2 * GIB)
    bench.start("writer", "headrace", "nvcomp", "nvcomp's Codec")
    command = native.command_for(bench, _numbers(bench, size, bench.device), bench.device)
    for way in ("decode", "encode"):
        settings = _nvcomps_best(bench, way, size)
        arguments = (way, size, bench.device, settings)
        ours = Job(f"{way}, headrace", partial(native.ask, command, way))
        batched = Peer(
            f"{way}, nvcomp {settings}", partial(nvcomp_trials.batched, *arguments), "nvcomp"
        )
        checked = Peer(
            f"{way}, nvcomp with checksums",
            partial(nvcomp_trials.with_checksums, *arguments),
            "nvcomp's Codec",
        )
        bench.in_turns({ours: ROUNDS, batched: ROUNDS, checked: 3})
        bench.speedup(f"{way} / nvCOMP at its best", ours, batched, checked, target=">= 3")
        bench.speedup(f"{way} / nvCOMP with checksums", ours, checked)
        own, theirs = bench.value(ours, key=RATIO), bench.value(batched, checked, key=RATIO)
        bench.ratio(f"{way}, ratio / nvCOMP's", own, theirs, ">= 1")
