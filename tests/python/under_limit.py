"""Works under a limit, and then without it. Usage: under_limit.py FOLDER DEVICE LIMIT AMOUNT

Each job must give the right bytes or an error of Headrace's. A line says which, for each try.
"""

import contextlib
import os
import random
import resource
import sys
from pathlib import Path

import headrace as hr

folder, device, limit, amount = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])

content = random.Random(amount).randbytes(9_000_001)
offsets = range(0, 8_000_000, 8_000)
rows = b"".join(content[offset : offset + 100] for offset in offsets)
(folder / "data").write_bytes(content)
source = hr.to_device(content, device)
old = {name: hr.to_device(name.encode() * 1_000_000, device) for name in "abc"}
new = {name: hr.to_device(name.upper().encode() * 1_000_000, device) for name in "abc"}
hr.save(old, folder / "model", max_shard_size=1_000_000)
hr.save(old, folder / "small", compress=True)


def values(tensors):
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


# A job's check runs after the limit is lifted, since it needs memory and descriptors too.
def read(engine, buffer, **options):
    with hr.File(folder / "data", engine=engine) as file:
        file.read(buffer, **options)
    return lambda: buffer.tobytes() == content


def read_cold(engine, buffer):
    return read(engine, buffer, cache="bypass")


def gather(engine, buffer):
    with hr.File(folder / "data", engine=engine) as file:
        file.gather(buffer, offsets, 100, cache="bypass")
    return lambda: buffer.tobytes().startswith(rows)


def write(engine, _):
    with hr.File(folder / "copy", "replace", engine=engine) as file:
        file.write(source, cache="bypass")
    return lambda: (folder / "copy").read_bytes() == content


def load(engine, _):
    tensors = hr.load(folder / "model", device=device, engine=engine)
    return lambda: values(tensors) in (values(old), values(new))


def save(engine, _):
    hr.save(new, folder / "model", max_shard_size=1_000_000, engine=engine)
    return lambda: values(hr.load(folder / "model")) == values(new)


def load_compressed(engine, _):
    tensors = hr.load(folder / "small", device=device, engine=engine)
    return lambda: values(tensors) == values(old)


def save_compressed(engine, _):
    hr.save(old, folder / "model", max_shard_size=1_000_000, compress=True, engine=engine)
    return lambda: values(hr.load(folder / "model")) == values(old)


def batches(engine, _):
    array = hr.open_array(folder / "data", dtype="uint8", window=8_000, engine=engine)
    taken = list(hr.batches(array, 500, shuffle=True, with_rows=True, device=device))
    return lambda: all(
        batch.tobytes() == b"".join(content[row * 8_000 : (row + 1) * 8_000] for row in numbers)
        for numbers, batch in taken
    )


def in_use():
    if limit == "NOFILE":
        return max(int(link.name) for link in Path("/proc/self/fd").iterdir())
    if limit == "AS":
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return 0


@contextlib.contextmanager
def limited():
    """Leaves `amount` beyond what is in use."""
    if limit == "CPUS":
        usual = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(usual)[:amount])
        yield
        os.sched_setaffinity(0, usual)
        return
    which = getattr(resource, f"RLIMIT_{limit}")
    usual = resource.getrlimit(which)
    resource.setrlimit(which, (in_use() + amount, usual[1]))
    yield
    resource.setrlimit(which, usual)


for job in read, read_cold, gather, write, load, save, load_compressed, save_compressed, batches:
    engine = None
    for circumstance in limited, contextlib.nullcontext:
        buffer = hr.to_device(bytes(len(content)), device)
        with circumstance():
            try:
                engine = engine or hr.Engine()
                outcome = job(engine, buffer)
            except (hr.Error, MemoryError) as error:
                outcome = error
        if isinstance(outcome, Exception):
            print(circumstance.__name__, job.__name__, type(outcome).__name__, outcome)
        else:
            print(circumstance.__name__, job.__name__, "right" if outcome() else "WRONG")
        assert values(hr.load(folder / "model")) in (values(old), values(new))
