"""Which figures the docs show, and where each is found in the result file."""

import re
from collections.abc import Mapping
from typing import NamedTuple


class Unit(NamedTuple):
    name: str
    key: str
    factor: float
    more_is_better: bool = False


GB_PER_S = Unit("GB/s", "speed", 1e-9, True)
TFLOPS = Unit("TFLOP/s", "operations_per_second", 1e-12, True)
SECONDS = Unit("s", "seconds", 1)
MILLISECONDS = Unit("ms", "seconds", 1e3)
MICROSECONDS = Unit("µs", "call_seconds", 1e6)
CPU_TIME = Unit("CPU-ms/GB", "cpu_per_byte", 1e12)
HOST_MIB = Unit("MiB", "host_bytes", 2**-20)
GPU_MIB = Unit("MiB", "device_bytes", 2**-20)
SMALLER = Unit("x smaller", "compression_ratio", 1, True)
TIMES = Unit("x the model", "ratio", 1)


class Figure(NamedTuple):
    """Rows are given as regular expressions. Where several rows match, the fastest counts."""

    title: str
    table: str
    """As `suite:table`."""
    others: Mapping[str, str] = {}
    """The alternatives' rows, by their labels."""
    limits: Mapping[str, str] = {}
    """The rows that show what the hardware allows, by their labels."""
    ours: str = "headrace"
    unit: Unit = GB_PER_S


KVIKIO = {"kvikIO": "kvikio .*"}
PCIE, DISK, DISK_WRITES = {"PCIe": "PCIe"}, {"disk": "disk"}, {"disk": "disk, writing"}
FIO, DATA_LOADER = {"fio": "fio.*"}, {"DataLoader": "DataLoader.*"}
FROM_FILES = {"diffusers": "diffusers from files", "accelerate": "accelerate from files"}
ALL_PINNED = {"diffusers": "diffusers, all pinned"}
RESIDENT = {"resident": "resident: tokens=8192"}
LOADERS = {
    "InstantTensor": "instanttensor(?!.*iterating).*",
    "fastsafetensors": "fastsafetensors(?!.*iterating).*",
    "Run:ai": "runai(?!.*iterating).*",
    "safetensors": "safetensors.*",
}
ITERATORS = {
    label: row.replace("(?!.*iterating).*", ".*, iterating") for label, row in LOADERS.items()
}


def _drop_in(title: str, table: str) -> Figure:
    others = {"safetensors": "safetensors"}
    return Figure(title, f"safetensors:{table}", others, ours="headrace.safetensors")


def _patched(title: str, table: str, row: str, limits: Mapping[str, str] | None = None) -> Figure:
    row = re.escape(row)
    return Figure(title, table, {"unpatched": row}, limits or {}, f"{row}, (patched|headrace run)")


def _beside_plain(title: str, table: str, prefix: str) -> Figure:
    return Figure(title, table, {"uncompressed": f"{prefix}plain"}, ours=f"{prefix}compressed")


def _pass(
    title: str, way: str, tokens: int, others: Mapping[str, str], limits: Mapping[str, str]
) -> Figure:
    rows = {label: f"{other}: tokens={tokens}" for label, other in others.items()}
    return Figure(title, "offload:cached", rows, limits, f"{way}: tokens={tokens}")


def _kernel(title: str, way: str) -> Figure:
    return Figure(
        title, "gpu-codec:kernels", {"nvCOMP": f"{way}, nvcomp.*"}, {}, f"{way}, headrace"
    )


def _ratio(title: str, kind: str) -> Figure:
    others = {"ZipNN": f"{kind}, zipnn"}
    return Figure(title, "host-codec:ratios", others, ours=f"{kind}, headrace", unit=SMALLER)


CACHED_FILE = Figure(
    "Read a cached file", "files:read", KVIKIO, PCIE | {"page cache": "page cache"}
)
FOUR_CPUS = Figure(
    "Read a cached file on 4 CPUs",
    "files:few-cpus",
    {"kvikIO": "4 CPUs, kvikio .*"},
    ours="4 CPUs, auto",
)
GATHER = Figure(
    "Gather cached 4 KiB rows",
    "files:gather",
    {"pread": "pread, 4 KiB"} | KVIKIO,
    ours="headrace, 4 KiB",
)
SMALL_READS = Figure("Read 4 KiB at a time", "files:small-reads", {"pread and copy": "pread .*"})
CACHED_WRITE = Figure("Write to the page cache", "files:write", KVIKIO)
FIRST_LOAD = Figure("Load a cached 16 GB model", "first-load:all-cpus", LOADERS, PCIE)
FIRST_LOAD_ON_FOUR = Figure("Load it on 4 CPUs", "first-load:four-cpus", LOADERS)
SMALL_TENSORS = Figure("Load 20,000 tensors of 16 KiB", "models:small", LOADERS, unit=MILLISECONDS)
COLD_MODEL = Figure("Load a cold 4 GB model", "cold-models:cold", LOADERS)
COMPRESSED_LOAD = FIRST_LOAD._replace(ours="headrace, compressed")
COMPRESSED_PASS = _pass("The same, compressed", "headrace, compressed", 1, ALL_PINNED, PCIE)
TRANSFORMERS = _patched("transformers, 16 GB, `device_map`", "libraries:transformers", "device_map")
IMAGES = Figure("Batches of 256 images of 147 KiB", "batches:images", DATA_LOADER, PCIE)

HEADLINES = (
    COMPRESSED_LOAD._replace(title="Load a cached 16 GB model, compressed"),
    FIRST_LOAD._replace(title="Load it plain"),
    TRANSFORMERS._replace(
        title="Load it with unmodified transformers",
        others={"unpatched": r"device_map|then \.to\(device\)"},
    ),
    COMPRESSED_PASS._replace(title="Stream a compressed model's layers"),
    IMAGES._replace(title="Shuffled batches of images"),
    *(CACHED_FILE, COLD_MODEL),
)
CHART = (*HEADLINES[:2], FIRST_LOAD_ON_FOUR, COLD_MODEL, *HEADLINES[2:5], CACHED_FILE)

# Each key is the name of a pair of markers in docs/performance.md.
SECTIONS = {
    "models": (
        FIRST_LOAD,
        FIRST_LOAD_ON_FOUR,
        Figure("Load it again", "models:cached", LOADERS, PCIE),
        Figure("Iterate over it", "models:cached", ITERATORS, ours="headrace, iterating"),
        SMALL_TENSORS,
        COLD_MODEL,
        Figure("The same, beside the disk", "cold-models:disk", limits={"disk": "disk, reading"}),
        Figure("Save a 4 GB model durably", "cold-models:disk", {}, DISK_WRITES, "headrace save"),
        Figure(
            "Pause for an 8 GB background save",
            "checkpoints:pause",
            {"PyTorch async_save": "torch async_save"},
            ours="headrace save_async",
            unit=SECONDS,
        ),
        Figure(
            "Load two 4 GB replicas",
            "replicas:replicas",
            {"two loads": "the device twice, a load for each"},
            ours="the device twice, one read",
            unit=SECONDS,
        ),
        Figure("Load 2 GB from S3", "s3:download", {"boto3": "boto3.*", "Run:ai": "runai.*"}),
        Figure(
            "From S3 to the GPU, 30 ms away",
            "s3-models:delay",
            limits={"no delay": "direct|relayed"},
            ours="30 ms later",
        ),
        Figure(
            "Load a cached 8 GB `.pt` file",
            "pytorch:cached",
            {"`torch.load`": r"torch\.load.*"},
            {"from safetensors": "headrace, safetensors"},
            r"headrace, \.pt",
        ),
        Figure(
            "Convert 16 GB on the host",
            "convert:convert",
            limits={"disk": "the disk, writing"},
            ours="headrace convert",
        ),
    ),
    "compression": (
        _ratio("SmolLM2, bfloat16", "bfloat16"),
        _ratio("SmolLM2, scaled to float8", "float8"),
        _ratio("DistilGPT2, float32", "float32"),
        COMPRESSED_LOAD,
        FIRST_LOAD_ON_FOUR._replace(ours=COMPRESSED_LOAD.ours),
        Figure("Load it again", "compressed:cached", LOADERS, PCIE, COMPRESSED_LOAD.ours),
        _beside_plain("Load a cold 4 GB model", "compressed:disk", "cold, "),
        _beside_plain("Save it durably", "compressed:disk", "save, "),
        _beside_plain("Load 2 GB from S3", "s3-models:compressed", ""),
        Figure("Extra GPU memory to load", "compressed:gpu-memory", ours="load", unit=GPU_MIB),
        _kernel("The decoding kernel", "decode"),
        _kernel("The encoding kernel", "encode"),
        Figure("Decode on one CPU core", "host-codec:one-core", {"ZipNN": "zipnn.*"}),
    ),
    "programs": (
        TRANSFORMERS,
        _patched("The same, then `.to`", "libraries:transformers", "then .to(device)"),
        _patched("diffusers, 24 GB, `device_map`", "libraries:diffusers", "device_map"),
        _patched("The same, then `.to`", "libraries:diffusers", "then .to(device)"),
        _patched("`torch.load`, 8 GB", "patched:torch-load", "torch.load"),
        _patched("`module.to`, 8 GB", "copies:from-heap", "module.to", {"PCIe": "PCIe.*"}),
        _patched("The same, back to the host", "copies:to-host", "module.to", {"PCIe": "PCIe.*"}),
        Figure(
            "One of eight vLLM ranks' reads",
            "vllm-rank:first-load",
            {"vLLM's method": "narrow and copy.*"},
        ),
        Figure(
            "Starting Python",
            "patched:no-load",
            {"unpatched": "start"},
            ours="start, headrace run",
            unit=MILLISECONDS,
        ),
    ),
    "offload": (
        _pass("A pass of one token", "headrace", 1, FROM_FILES, PCIE),
        _pass("A pass of 8,192 tokens", "headrace", 8192, FROM_FILES, RESIDENT),
        _pass("One token, beside a pinned model", "headrace", 1, ALL_PINNED, PCIE),
        COMPRESSED_PASS,
        Figure(
            "Set-up",
            "offload:cached",
            {label: f"{way}: set-up" for label, way in FROM_FILES.items()},
            ours="headrace: set-up",
            unit=SECONDS,
        ),
        Figure(
            "The first pass",
            "offload:cached",
            {label: f"{way}: first pass" for label, way in FROM_FILES.items()},
            ours="headrace: first pass",
            unit=SECONDS,
        ),
    ),
    "training": (
        IMAGES,
        Figure("Batches of 512 windows of 2 KiB", "batches:tokens", DATA_LOADER),
        Figure("The images, cold", "cold-batches:cold-images", limits=FIO),
        Figure("The windows, cold", "cold-batches:cold-tokens", limits=FIO),
        Figure("Read Zarr with zstd", "chunked-arrays:zarr", {"tensorstore": "tensorstore.*"}),
        Figure("Read HDF5 with gzip", "chunked-arrays:hdf5", {"h5py": "h5py"}),
        Figure(
            "`dcp.load`, 8 GB", "sharded:tmpfs", {"PyTorch": "torch load"}, PCIE, "headrace load"
        ),
        Figure("`dcp.save`", "sharded:tmpfs", {"PyTorch": "torch save.*"}, ours="headrace save"),
        Figure("`dcp.save`, durably", "sharded:disk", {}, DISK_WRITES, "headrace save"),
        Figure(
            "The pause of `dcp.async_save`",
            "sharded:pause",
            limits={"PCIe": "PCIe.*"},
            ours="headrace async_save",
        ),
    ),
    "files": (
        CACHED_FILE,
        Figure("Its CPU time, beside kvikIO at its fastest", "files:read", KVIKIO, unit=CPU_TIME),
        Figure(
            "The same, beside its defaults",
            "files:read",
            {"kvikIO": "kvikio defaults"},
            unit=CPU_TIME,
        ),
        Figure(
            "The same, by the route `pinned`",
            "files:read",
            {"kvikIO": "kvikio defaults"},
            ours="headrace, route pinned",
            unit=CPU_TIME,
        ),
        Figure("The same read, while a quarter of the CPUs copy memory", "files:busy-host", KVIKIO),
        FOUR_CPUS,
        Figure("Read 16 MiB at a time", "transfers:mid-size", {}, PCIE, "16 MiB, 1 in flight"),
        Figure("Read 64 MiB at a time", "transfers:mid-size", {}, PCIE, "64 MiB, 1 in flight"),
        SMALL_READS,
        GATHER,
        CACHED_WRITE,
        Figure("Read a cold file", "disk:cold-read", KVIKIO, DISK),
        Figure("Gather cold 4 KiB rows", "disk:cold-gather", FIO),
        Figure("Write durably", "disk:durable-write", {}, DISK),
    ),
    "drop-ins": (
        _drop_in("`load_file`, 4 GB", "load-file"),
        _drop_in("`load_file` to the CPU, then read it", "read-on-cpu"),
        _drop_in("`save_file`", "save-file"),
        Figure("`CuFile.read`, 4 GB", "kvikio:cufile-read", KVIKIO, ours="headrace.kvikio"),
        Figure(
            "`from_pretrained`, 8 GB",
            "transformers:from-pretrained",
            {"transformers": "transformers.*"},
        ),
    ),
    "compute": (
        Figure(
            "32,768 x 32,768 float32 matmul",
            "matmul:square",
            {},
            {"resident cuBLAS": "cuBLAS, resident"},
            unit=TFLOPS,
        ),
        Figure(
            "The same, beside cuBLASXt", "matmul:cublas-xt", {"cuBLASXt": "cuBLASXt.*"}, unit=TFLOPS
        ),
        Figure("16 GB matrix times a vector", "matmul:vector", {}, {"read": "headrace raw read"}),
        Figure(
            "Kernel over 16 GB of chunks",
            "chunks:overlap",
            limits={"read": "chunks alone", "kernel": "kernel alone"},
            ours="chunks with the kernel",
            unit=SECONDS,
        ),
        Figure(
            "Kernel launch from Python",
            "launch:launch",
            {"CuPy": "cupy RawKernel"},
            ours="headrace, hr.Array",
            unit=MICROSECONDS,
        ),
    ),
    "costs": (
        Figure(
            "Extra host memory to read 20 GiB",
            "file-memory:memory",
            ours="20480 MiB, cold",
            unit=HOST_MIB,
        ),
        Figure("Extra GPU memory to load a model", "model-memory:gpu-memory", unit=GPU_MIB),
        Figure(
            "Bytes read by 3 ranks",
            "ranks:shared-load",
            {"separate loads": "3 ranks, read apart .*"},
            ours="3 ranks, read together .*",
            unit=TIMES,
        ),
        Figure("`import headrace`", "import:import-time", unit=MILLISECONDS),
    ),
}
SHOWN_TABLES = {figure.table for section in SECTIONS.values() for figure in section}
