"""A Llama whose layers stream from their files, beside accelerate's and diffusers' offloading.

Every way gets the same GPU memory: that of the embeddings, the head and two layers. A speed counts
the bytes of all layers, whichever of them stay.
"""

import gc
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.bench import Bench, Job, Peer
from harness.synthetic import Model
from harness.timing import host_memory, pcie, timed
from harness.worker import Values
from suites.drop_ins import llama
from suites.model_trials import disk_read, evict

LAYERS_ON_GPU = 2


class Setting(NamedTuple):
    folder: Path
    device: str
    limit: int

    @property
    def plain(self) -> Path:
        return self.folder / "plain"

    @property
    def compressed(self) -> Path:
        return self.folder / "compressed"

    def logits(self, tokens: int) -> Path:
        """Where the resident model leaves its output."""
        return self.folder / f"logits-{tokens}.pt"


class Way(NamedTuple):
    name: str
    load: Callable[[Setting], Any]
    passes: int = 3
    is_peer: bool = False


class Loaded(NamedTuple):
    way: str
    model: Any
    host_bytes_before: int
    free_device_bytes_before: int


_loaded: list[Loaded] = []
"""A worker keeps one model between its trials."""


def _layer_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.model.layers.parameters())


def import_libraries(with_peers: bool) -> Values:
    """In each worker, since an import may start CUDA, which their parent must never do."""
    import transformers

    import headrace.transformers  # noqa: F401

    transformers.LlamaForCausalLM  # noqa: B018
    transformers.logging.disable_progress_bar()
    if with_peers:
        import diffusers.hooks  # noqa: F401
    return {}


def create(folder: Path, layers: int, device: str, scale: float, with_compressed: bool) -> Values:
    """Gives the memory limit."""
    import headrace as hr

    model, setting = llama(layers, device, scale), Setting(folder, device, 0)
    model.config.update({"architectures": [type(model).__name__], "dtype": model.dtype})
    for place in (setting.plain, setting.compressed)[: 1 + with_compressed]:
        model.config.save_pretrained(place)
        hr.save(model, place, compress=place == setting.compressed)
    layer = _layer_bytes(model) // len(model.model.layers)
    others = sum(weight.nbytes for weight in model.parameters()) - _layer_bytes(model)
    # A model that is scaled down has fewer layers than the limit would hold.
    return {"limit": others + int(layer * min(LAYERS_ON_GPU, len(model.model.layers) * 0.9))}


def resident(setting: Setting) -> Any:
    from headrace.transformers import from_pretrained

    return from_pretrained(setting.plain, device=setting.device)


def streamed(setting: Setting, is_compressed: bool = False, **options: Any) -> Any:
    from headrace.transformers import from_pretrained

    folder = setting.compressed if is_compressed else setting.plain
    return from_pretrained(folder, device=setting.device, memory_limit=setting.limit, **options)


def group_offloaded(setting: Setting, from_files: bool) -> Any:
    """One layer is in use while a side stream brings the next."""
    import transformers
    from diffusers.hooks import apply_group_offloading

    model = transformers.LlamaForCausalLM.from_pretrained(setting.plain)
    # diffusers would move these to the GPU and back in every pass, so it does not get to see them.
    # It does see the last norm, since it sets up no prefetching for a module with only layers.
    others = {name: getattr(model.model, name) for name in ("embed_tokens", "rotary_emb")}
    for name in others:
        delattr(model.model, name)
    has_streams = setting.device != "cpu"
    apply_group_offloading(
        model.model,
        torch.device(setting.device),
        num_blocks_per_group=1,
        non_blocking=True,
        use_stream=has_streams,
        record_stream=has_streams,
        offload_to_disk_path=str(setting.folder / "diffusers") if from_files else None,
    )
    for name, module in others.items():
        setattr(model.model, name, module.to(setting.device))
    model.lm_head.to(setting.device)
    return model


def dispatched(setting: Setting, place: str) -> Any:
    """It streams one matrix at a time, which leaves room for a whole layer to stay."""
    import transformers

    count = transformers.LlamaConfig.from_pretrained(setting.plain).num_hidden_layers
    staying = ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")
    device_map = dict.fromkeys(staying, setting.device) | {
        f"model.layers.{index}": place if index >= min(LAYERS_ON_GPU, count) - 1 else setting.device
        for index in range(count)
    }
    return transformers.LlamaForCausalLM.from_pretrained(
        setting.plain, device_map=device_map, offload_folder=setting.folder / "accelerate"
    )


RESIDENT = Way("resident", resident)
PLAIN = Way("headrace", streamed)
COMPRESSED = Way("headrace, compressed", partial(streamed, is_compressed=True))
UNCACHED = Way("headrace, uncached", partial(streamed, host_limit=0), passes=2)
DIFFUSERS = Way("diffusers from files", partial(group_offloaded, from_files=True), 2, True)
ACCELERATE = Way("accelerate from files", partial(dispatched, place="disk"), 1, True)
PEERS = (
    Way("diffusers, all pinned", partial(group_offloaded, from_files=False), is_peer=True),
    DIFFUSERS,
    ACCELERATE,
    Way("accelerate from memory", partial(dispatched, place="cpu"), 1, is_peer=True),
)


def unload() -> Values:
    _loaded.clear()
    gc.collect()
    return {}


def _free_device_bytes(device: str) -> int:
    if device == "cpu":
        return 0
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0])


def set_up(way: Way, setting: Setting) -> Values:
    unload()
    before = host_memory("VmRSS"), _free_device_bytes(setting.device)
    with timed(0, setting.device) as values:
        model = way.load(setting)
    _loaded.append(Loaded(way.name, model, *before))
    return {"seconds": values["seconds"]}


def time_passes(way: Way, setting: Setting, tokens: int, is_first: bool = False) -> Values:
    """The timed passes follow another at once, so that none starts with a head start."""
    if not _loaded or _loaded[0].way != way.name:
        raise RuntimeError("its set-up failed")
    model, count = _loaded[0].model, 1 if is_first else way.passes
    prompt = torch.arange(tokens, device=setting.device)[None] % model.config.vocab_size
    run = torch.no_grad()(partial(model, prompt, use_cache=False, logits_to_keep=1))
    if not is_first:
        run()
    with timed(_layer_bytes(model), setting.device) as values:
        start = time.process_time()
        outputs = [run().logits for _ in range(count)]
    cpu_seconds = (time.process_time() - start) / count
    if way.name == RESIDENT.name:
        torch.save(outputs[0], setting.logits(tokens))
    expected = torch.load(setting.logits(tokens))
    if not all(torch.equal(output, expected) for output in outputs):
        raise ValueError("the logits differ from the resident model's")
    del values["host_bytes"]
    values["seconds"] /= count
    if offload := getattr(model, "offload", None):
        values["streamed_bytes"] = offload.streamed_bytes
    return values | {"cpu_seconds": cpu_seconds}


def measure_memory(device: str) -> Values:
    """What the process has gained since before the set-up. Pinned pages are the page cache's."""
    ((_, model, host_before, free_before),) = _loaded
    return {
        "host_bytes": max(host_memory("VmRSS") - host_before - model.offload.pinned_bytes, 0),
        "device_bytes": free_before - _free_device_bytes(device),
    }


class Rows(NamedTuple):
    set_up: Job
    passes: list[Job]


def _prepare(bench: Bench, folder: Path, layers: int, with_compressed: bool) -> Setting:
    making = partial(create, folder, layers, bench.device, bench.scale, with_compressed)
    return Setting(folder, bench.device, int(bench.run(Job("create", making, timeout=60))["limit"]))


def _measure(bench: Bench, way: Way, setting: Setting, lengths: list[int]) -> Rows:
    def job(what: str, trial: Callable[[], Values]) -> Job:
        kind, worker = (Peer, "peers") if way.is_peer else (Job, "headrace")
        return kind(f"{way.name}: {what}", trial, worker, timeout=40)

    timing = partial(time_passes, way, setting)
    rows = Rows(
        job("set-up", partial(set_up, way, setting)),
        [job(f"tokens={tokens}", partial(timing, tokens)) for tokens in lengths],
    )
    bench.in_turns({rows.set_up: 1})
    bench.in_turns({job("first pass", partial(timing, lengths[0], is_first=True)): 1})
    bench.in_turns(dict.fromkeys(rows.passes, 1 if way.is_peer or way is UNCACHED else 3))
    return rows


def _judge_costs(bench: Bench, way: Way, rows: Rows, setting: Setting) -> None:
    memory = Job(f"{way.name}: memory", partial(measure_memory, bench.device))
    bench.in_turns({memory: 1})
    cpu, seconds = (bench.value(rows.passes[0], key=key) for key in ("cpu_seconds", "seconds"))
    host, device = (bench.value(memory, key=key) for key in ("host_bytes", "device_bytes"))
    bench.ratio(f"{way.name}: set-up / 1 s", bench.value(rows.set_up, key="seconds"), 1, "<= 1")
    bench.ratio(f"{way.name}: cores", cpu, seconds, "<= 2")
    bench.ratio(f"{way.name}: host memory / 1 GB", host, 1e9, "<= 1")
    bench.ratio(f"{way.name}: GPU memory / limit", device, setting.limit, "<= 1")


def cached(bench: Bench) -> None:
    """16 layers of Llama 3 8B, which are 9.1 GB with the embeddings and the head, on tmpfs."""
    imports = [
        Job("import", partial(import_libraries, False), timeout=60),
        Peer("import", partial(import_libraries, True), "peers", timeout=60),
    ]
    if not bench.has_gpu:
        import_libraries(False)  # With no CUDA to start, the workers can share one import.
    bench.start("headrace", "peers")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(bench.try_run, imports))
    setting = _prepare(bench, bench.tmpfs / "offload", 16, with_compressed=True)
    lengths = [1, max(round(8192 * bench.scale), 2)]
    bus = Job("PCIe", partial(pcie, 4 << 30, bench.device))
    if bench.has_gpu:
        bench.in_turns({bus: 3})
    passes = {}
    for way in (RESIDENT, PLAIN, COMPRESSED, *PEERS):
        rows = _measure(bench, way, setting, lengths)
        passes[way] = rows.passes
        if way in (PLAIN, COMPRESSED):
            _judge_costs(bench, way, rows, setting)
    bench.stop("peers")
    bench.run(Job("unload", unload))
    shutil.rmtree(setting.folder)

    for index, tokens in enumerate(lengths):
        ours, start = passes[PLAIN][index], f"tokens={tokens}: "
        crossing = bench.value(ours, key="streamed_bytes") / (bench.value(bus) or float("inf"))
        bound = max(bench.value(passes[RESIDENT][index], key="seconds"), crossing)
        seconds = bench.value(ours, key="seconds")
        bench.ratio(f"{start}time / the longer of resident and PCIe", seconds, bound, "<= 1.1")
        for peer, target in ((DIFFUSERS, ">= 2.8"), (ACCELERATE, ">= 12")):
            bench.speedup(
                f"{start}headrace / {peer.name}", ours, passes[peer][index], target=target
            )
    peers = (passes[peer][0] for peer in PEERS)
    bench.speedup("compressed / the fastest peer", passes[COMPRESSED][0], *peers, target=">= 1.35")


def uncached(bench: Bench) -> None:
    """6 such layers on the disk, with no room in the page cache."""
    setting = _prepare(bench, bench.disk / "offload", 6, with_compressed=False)
    bench.run(Job("resident", partial(set_up, RESIDENT, setting)))
    bench.run(Job("resident", partial(time_passes, RESIDENT, setting, 1, is_first=True)))
    evict(setting.plain / "model.safetensors")
    (ours,) = _measure(bench, UNCACHED, setting, [1]).passes
    bench.run(Job("unload", unload))
    disk = Job("the disk", partial(disk_read, Model(setting.plain, ())))
    bench.in_turns({disk: 2})
    speed = bench.value(ours, key="streamed_bytes") / (bench.value(ours, key="seconds") or 1)
    bench.ratio("streamed bytes / the disk", speed, bench.value(disk), ">= 0.9")
    shutil.rmtree(setting.folder)
