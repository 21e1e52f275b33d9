"""Engines."""

import functools
from dataclasses import dataclass

from headrace import _core
from headrace._arguments import natural, size, text, wrong_type


@dataclass(frozen=True)
class Counters:
    """What one route has done for one device. An operation is one task of the engine."""

    route: str
    device: str
    direction: str
    operations: int
    bytes: int
    errors: int
    size_bytes: list[int]
    """A histogram, like the latencies: item i counts the values from 2**i up to 2**(i + 1)."""
    latency_nanoseconds: list[int]


class Engine:
    """Runs transfers. It starts threads and pins memory on first need, and idles with no CPU.

    `threads=0` is one per usable CPU, up to 16. `staging_limit` bounds its host memory, by default
    to 256 MiB; URLs may add half as much. `route` and `cache` are for transfers that set none.

    `threads` may be up to 256. URLs have up to 32 threads of their own, depending on
    `staging_limit`, so a slow server does not hold up a disk. After `fork`, the child can move host
    memory with the same engines and files. GPU memory and the parent's transfers give errors there.
    At exit, reads are cancelled and writes are finished, unless they make no progress for 10
    seconds.
    """

    def __init__(
        self,
        *,
        threads: int = 0,
        staging_limit: int | str | None = None,
        route: str = "auto",
        cache: str = "auto",
    ) -> None:
        self._core = _core.Engine(
            natural(threads, "threads", 2**31),
            None if staging_limit is None else size(staging_limit, "staging_limit"),
            text(route, "route"),
            text(cache, "cache"),
        )

    @property
    def threads(self) -> int:
        return self._core.options()[0]

    @property
    def staging_limit(self) -> int:
        return self._core.options()[1]

    @property
    def route(self) -> str:
        return self._core.options()[2]

    @property
    def cache(self) -> str:
        return self._core.options()[3]

    def counters(self) -> list[Counters]:
        """One entry for each route, device and direction that has been used."""
        return [Counters(*fields) for fields in self._core.counters()]

    def __repr__(self) -> str:
        return "Engine(threads={}, staging_limit={}, route={!r}, cache={!r})".format(
            *self._core.options()
        )


@functools.cache
def default_engine() -> Engine:
    """The engine of calls that name none. The HEADRACE_* variables set it, on its first use."""
    engine = Engine.__new__(Engine)
    engine._core = _core.default_engine()
    return engine


def core_engine(engine: Engine | None) -> _core.Engine:
    if not isinstance(engine, Engine | None):
        raise wrong_type("engine", "an Engine", engine)
    return (engine or default_engine())._core
