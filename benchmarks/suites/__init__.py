"""The list of suites. A table is measured by the function of its name in the suite's module."""

from typing import NamedTuple


class Suite(NamedTuple):
    summary: str
    module: str
    tables: tuple[str, ...]
    seconds: float = 120
    """The time limit."""
    uses_torch: bool = True
    """Whether each worker starts PyTorch on the GPU, and empties its cache between trials."""
    quick_scale: float = 0.0001


SUITES = {
    "files": Suite(
        "A cached file from C++, beside kvikIO and plain code",
        "files",
        ("read", "busy-host", "few-cpus", "gather", "small-reads", "first-read", "write"),
        seconds=240,
        uses_torch=False,
    ),
    "disk": Suite(
        "Cold reads and durable writes, beside the disk, kvikIO and fio",
        "files",
        ("durable-write", "cold-read", "cold-gather"),
        seconds=240,
        uses_torch=False,
    ),
    "file-memory": Suite(
        "The cost of planning, and memory beyond the destination",
        "files",
        ("planning", "memory"),
        uses_torch=False,
    ),
    "transfers": Suite("Cached reads of 16 to 64 MiB, beside PCIe", "transfers", ("mid-size",)),
    "copies": Suite(
        "A module to the GPU and back under `hr.patch()`, beside PCIe and PyTorch alone",
        "copies",
        ("from-heap", "from-file", "to-host", "state", "cast", "buffers"),
        seconds=240,
    ),
    "builds": Suite(
        "This build in turns with the one that --against names",
        "builds",
        ("read", "model", "small", "gather", "cast", "save"),
        seconds=240,
    ),
    "models": Suite("Cached models, beside four loaders", "models", ("cached", "small"), 240),
    "first-load": Suite(
        "A cached model, plain and compressed, as the first load of a new process",
        "first_load",
        ("all-cpus", "four-cpus"),
        seconds=360,
    ),
    "tmpfs-models": Suite("The same on tmpfs", "models", ("tmpfs",), 180),
    "cold-models": Suite("Saves and cold loads", "models", ("disk", "cold"), 240),
    "model-memory": Suite("Memory and time per tensor", "models", ("gpu-memory", "counts")),
    "replicas": Suite("Several copies of a model from one read", "models", ("replicas",)),
    "compressed": Suite(
        "Compressed models, beside plain ones, PCIe and three loaders",
        "compressed",
        ("cached", "few-cpus", "gpu-memory", "disk"),
        seconds=300,
    ),
    "gpu-codec": Suite("The codec's kernels, beside nvCOMP's ANS", "codec", ("kernels",)),
    "host-codec": Suite(
        "Ratios on public weights and decoding on one core, beside ZipNN",
        "codec",
        ("ratios", "one-core"),
        seconds=600,
        uses_torch=False,
    ),
    "pytorch": Suite(
        "A cached .pt file, beside the same weights as safetensors and `torch.load`",
        "pytorch_files",
        ("cached",),
        seconds=300,
    ),
    "patched": Suite(
        "Unmodified programs under `headrace run`, beside plain Python",
        "patched",
        ("torch-load", "no-load"),
        seconds=240,
        quick_scale=0.005,
    ),
    "safetensors": Suite(
        "The drop-in beside the original",
        "drop_ins",
        ("load-file", "get-tensor", "save-file", "read-on-cpu"),
    ),
    "kvikio": Suite("The drop-in beside the original", "drop_ins", ("cufile-read",)),
    "transformers": Suite("The drop-in beside the original", "drop_ins", ("from-pretrained",), 240),
    "libraries": Suite(
        "transformers and diffusers with and without `hr.patch()`, as a process's first load",
        "libraries",
        ("transformers", "diffusers"),
        seconds=300,
    ),
    "vllm-rank": Suite(
        "One of eight ranks' reads of a Llama, beside the way of vLLM's own loader",
        "vllm_rank",
        ("first-load",),
    ),
    "offload": Suite(
        "A Llama that streams from its files, beside accelerate and diffusers",
        "offload",
        ("cached", "uncached"),
        seconds=240,
    ),
    "checkpoints": Suite("How long a save blocks training", "checkpoints", ("pause",), 240),
    "sharded": Suite(
        "The back end for torch.distributed.checkpoint, beside PyTorch's, PCIe and the disk",
        "sharded",
        ("tmpfs", "pause", "disk"),
        seconds=240,
    ),
    "convert": Suite(
        "`headrace convert` on the host, beside the disk",
        "convert",
        ("convert",),
        seconds=600,
        uses_torch=False,
    ),
    "matmul": Suite(
        "Matrices larger than the memory limit, beside cuBLAS and cuBLASXt",
        "matmul",
        ("square", "vector", "memory", "file", "cublas-xt"),
        seconds=300,
        quick_scale=1 / 256,
    ),
    "chunks": Suite("A kernel on chunks as they are read", "chunks", ("overlap", "memory")),
    "batches": Suite(
        "Shuffled batches, beside PCIe and a DataLoader", "batches", ("images", "tokens", "growth")
    ),
    "cold-batches": Suite(
        "The same from the disk, beside fio", "batches", ("cold-images", "cold-tokens")
    ),
    "chunked-arrays": Suite(
        "Compressed Zarr and HDF5 arrays, beside tensorstore and h5py",
        "chunked_arrays",
        ("zarr", "hdf5"),
    ),
    "ranks": Suite(
        "The bytes that a load on two and on three ranks moves",
        "ranks",
        ("shared-load",),
        seconds=480,
        uses_torch=False,
        quick_scale=0.02,
    ),
    "s3": Suite(
        "An S3 server on loopback, beside boto3 and Run:ai",
        "remote",
        ("download", "requests"),
        seconds=600,
        quick_scale=0.001,
    ),
    "s3-models": Suite(
        "A model from that server into the device, with a delay and compressed",
        "remote_models",
        ("delay", "compressed"),
        seconds=300,
    ),
    "tools": Suite(
        "`headrace bench` beside fio, and `headrace gdsio` beside NVIDIA's",
        "tools",
        ("fio", "gdsio"),
        seconds=300,
        uses_torch=False,
    ),
    "launch": Suite("A kernel launch, beside CuPy", "overhead", ("launch",), uses_torch=False),
    "counters": Suite("The cost of the counters", "overhead", ("counters",), uses_torch=False),
    "languages": Suite("C and Rust beside C++", "overhead", ("languages",), 300, uses_torch=False),
    "import": Suite("`import headrace`", "overhead", ("import-time",), uses_torch=False),
}
