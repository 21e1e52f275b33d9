"""Times work on a GPU or the host."""

from collections.abc import Callable
from typing import Any

from headrace import _core
from headrace._arguments import natural, stream_from, wrong_type
from headrace._memory.frameworks import imported_frameworks, stream_in_use


def timeit(
    work: Callable[[], object],
    *,
    warmup: int = 3,
    repeats: int | None = None,
    stream: Any = None,
    flush_cache: bool = True,
) -> _core.Timings:
    """Calls `work` many times, and returns the times of its first call, its launch and its kernels.

    CUDA events time the kernels. Work that they would not see whole, since it runs on the CPU or on
    other streams or waits for the GPU, is timed by the host's clock with a wait for every GPU.
    Either way it synchronizes whole GPUs, which CUDA forbids while any thread captures a graph.
    If another process shares the GPU, the host's clock may be used, and the samples then include
    the wait for that process.

    Args:
        work: A function of no arguments, such as `lambda: a @ x`. It must return what JAX computes.
        warmup: Untimed calls after the first one. At least one is made.
        repeats: By default as many as fit in a fifth of a second, from 3 to 200.
        stream: The stream that the work runs on. By default PyTorch's or CuPy's current stream.
        flush_cache: Empties the GPU's L2 cache before each call that events time.
    """
    if not callable(work):
        raise wrong_type("the work", "a function, such as `lambda: a @ x`", work)
    queue = stream_in_use() if stream is None else stream_from(stream, 0)
    waits = [each.await_result for each in imported_frameworks() if each.has_own_queue]

    def work_and_wait() -> None:
        result = work()
        for wait in waits:
            wait(result)

    return _core.timeit(
        work_and_wait if waits else work,
        natural(warmup, "warmup"),
        None if repeats is None else natural(repeats, "repeats"),
        queue,
        bool(flush_cache),
    )
