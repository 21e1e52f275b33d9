"""Matmuls from files, beside cuBLAS, cuBLASXt and the raw read, with the results checked.

The inputs are on tmpfs, where they count as cached and keep no disk busy.
"""

from functools import cache, partial

from harness.bench import GIB, KIB, Bench, Job, Peer
from suites import matmul_trials as trials
from suites.matmul_trials import Matmul, Matrix

SHAPES = {
    "a": (32768, 32768),
    "b": (32768, 32768),
    "short": (6144, 65536),
    "tall": (61440, 65536),
    "vector": (65536,),
    "matrix": (65536, 1024),
}
XT_ROUNDS_BY_BLOCK_SIZE = {8192: 2, 16384: 2, 4096: 1}


@cache
def _matrix(bench: Bench, name: str) -> Matrix:
    shape = tuple(max(1, round(size * bench.scale)) for size in SHAPES[name])
    matrix = Matrix(bench.tmpfs / f"{name}.npy", shape, seed=1 + list(SHAPES).index(name))
    bench.run(Job("create", partial(trials.create, matrix, bench.device), timeout=60))
    return matrix


def _square(bench: Bench) -> Matmul:
    memory_limit = max(64 * KIB, round(4 * GIB * bench.scale**2))
    return Matmul(_matrix(bench, "a"), _matrix(bench, "b"), bench.device, memory_limit)


def square(bench: Bench) -> None:
    resident = Job("cuBLAS, resident", partial(trials.resident, _square(bench)))
    ours = Job("headrace", partial(trials.into_array, _square(bench)))
    bench.in_turns({Job("headrace, the first call", ours.trial): 1})
    bench.in_turns({resident: 3, ours: 3})
    bench.speedup("headrace / resident", ours, resident, target=">= 0.9")


def vector(bench: Bench) -> None:
    matmul = Matmul(_matrix(bench, "tall"), _matrix(bench, "vector"), bench.device)
    ours = Job("headrace", partial(trials.into_array, matmul))
    raw = Job("headrace raw read", partial(trials.raw_read, matmul.a, bench.device))
    bench.in_turns({raw: 5, ours: 5})
    bench.speedup("matmul / raw read", ours, raw, target=">= 0.9")


def memory(bench: Bench) -> None:
    """Each size has a process of its own."""
    for right in ("vector", "matrix"):
        small, large = (
            Job(f"{left} by a {right}", partial(trials.peak_memory, matmul), left)
            for left in ("short", "tall")
            for matmul in [Matmul(_matrix(bench, left), _matrix(bench, right), bench.device)]
        )
        # Free GPU memory is the whole device's, so both must have started CUDA first.
        bench.warm_up(*(Job("start", dict, job.worker) for job in (small, large)))
        bench.in_turns({small: 1, large: 1})
        bench.stop(small.worker, large.worker)
        for place, key in (("host", "host_bytes"), ("GPU", "device_bytes")):
            above, below = (bench.value(job, key=key) for job in (large, small))
            bench.ratio(f"{place} memory by a {right}, 10x / 1x", above, below, "<= 1.05")


def file(bench: Bench) -> None:
    trial = partial(trials.into_file, _square(bench), bench.disk / "result.npy")
    bench.in_turns({Job("headrace, into a durable file", trial, timeout=60): 1})


def cublas_xt(bench: Bench) -> None:
    if not bench.has_gpu:
        return
    ours = Job("headrace", partial(trials.into_array, _square(bench)))
    xt = partial(trials.cublas_xt, _square(bench))
    tuned = [  # The first round also allocates, so each round counts by itself.
        Peer(f"cuBLASXt {block}, round {number + 1}", partial(xt, block), "xt")
        for block, rounds in XT_ROUNDS_BY_BLOCK_SIZE.items()
        for number in range(rounds)
    ]
    default = Peer("cuBLASXt, default", partial(xt, None), "xt")
    bench.in_turns(dict.fromkeys([ours, *tuned, default], 1))
    bench.speedup("headrace / cuBLASXt at its best", ours, *tuned)
    bench.speedup("headrace / cuBLASXt at its default", ours, default)
