"""Stands in for the zip reader of one `torch.load`, and reads its storages with the engine."""

from __future__ import annotations

import contextlib
import functools
import os
import pickletools
import re
import sys
import time
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch

from headrace import _core
from headrace._arguments import HOST
from headrace._arrays.read_ahead import FAILURES, abandon
from headrace._io.extents import Extent, read_extents
from headrace._io.file import File
from headrace._io.transfer import Transfer
from headrace._memory.frameworks import framework_named
from headrace._memory.frameworks.torch import HOLDS_A_HUGE_PAGE
from headrace._memory.view import View
from headrace._patch import tally
from headrace._patch.torch_load import WHAT

# PyTorch reads a smaller record in less time than it takes to describe one to the engine.
_SMALLEST_RECORD = 128 << 10
# Scanning one byte of a pickle takes about as long as the engine saves on this many of a storage.
_COST_OF_SCANNING = 1000
# The storages of one transfer are allocated while those of the one before are on their way.
_TRANSFER_BYTES = 512 << 20


class Archive:
    """Reads all storages at the first request for one, each straight to its final device.

    They have arrived before PyTorch sees any, so code that runs while it unpickles finds their
    values. A storage whose device only PyTorch can tell, as with a `map_location` function, is read
    to the host when asked for. After a failure PyTorch reads for itself, and raises its own error.
    """

    def __init__(self, reader: Any, file: IO[bytes], start: int, map_location: Any) -> None:
        self._reader, self._file, self._start = reader, file, start
        self._map_location = map_location
        self._source: File | None = None
        self._arrived: dict[str, Any] | None = None
        self._has_failed = False

    def __enter__(self) -> Archive:
        return self

    def __exit__(self, *exception: object) -> None:
        # An error's traceback keeps this object, and must not keep the storages.
        self._arrived = None
        if self._source is not None:
            self._source.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def is_all_for_gpus(self) -> bool:
        return bool(self._devices) and all(it not in (HOST, None) for it in self._devices.values())

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        if self._arrived is None:
            known = {it: to for it, to in self._devices.items() if to is not None}
            self._arrived = self._read({it: known[it] for it in self._large if it in known})
        storage = self._arrived.pop(name, None)
        if storage is None and name in self._large:
            storage = self._read({name: HOST}).get(name)
        if storage is None or storage.nbytes() != nbytes:
            return self._reader.get_storage_from_record(name, nbytes, kind)
        self._file.seek(self._offset(name) + nbytes)  # PyTorch would have left it there.
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    @functools.cached_property
    def _records(self) -> dict[str, zipfile.ZipInfo]:
        """Those of the storages, by PyTorch's names, which lack the archive's own folder."""
        try:
            with zipfile.ZipFile(self._file) as archive:
                records = {it.filename.partition("/")[2]: it for it in archive.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
            return {}
        return {name: record for name, record in records.items() if name.startswith("data/")}

    @functools.cached_property
    def _large(self) -> dict[str, int]:
        """The sizes of the records that the engine reads."""
        large = {name: it for name, it in self._records.items() if it.file_size >= _SMALLEST_RECORD}
        sizes = {name: record.file_size for name, record in large.items()}
        if any(it.compress_type != zipfile.ZIP_STORED or it.flag_bits & 1 for it in large.values()):
            why = "the archive is compressed or encrypted"
        elif not self._records or sum(sizes.values()) > os.fstat(self._file.fileno()).st_size:
            why = "the archive has no sound list of tensors"
        elif not sizes:
            why = "the tensors are too small to gain"
        else:
            return sizes
        tally.not_sped_up(WHAT, why)
        return {}

    @functools.cached_property
    def _devices(self) -> dict[str, int | None]:
        """Where PyTorch will put each storage, as far as that is known."""
        place = self._map_location
        if place == "cpu" or not _restores_plainly(self._reader):
            return dict.fromkeys(self._records, HOST if place == "cpu" else None)
        if isinstance(place, str | torch.device):
            return dict.fromkeys(self._records, _device_of(str(place)))
        if place is not None and type(place) is not dict:
            return {}
        pickled = self._reader.get_record("data.pkl")
        if len(pickled) * _COST_OF_SCANNING > sum(self._large.values()):
            return {}
        saved = saved_locations(pickled)
        devices = {it: _device_of((place or {}).get(it, it)) for it in set(saved.values())}
        return {name: devices[location] for name, location in saved.items()}

    def _offset(self, name: str) -> int:
        return self._start + int(self._reader.get_record_offset(name))

    def _read(self, devices: Mapping[str, int]) -> dict[str, Any]:
        """The storages of these records, or none after a failure."""
        if self._has_failed or not devices:
            return {}
        started = time.perf_counter()
        storages: dict[str, Any] = {}
        transfers: set[Transfer] = set()
        try:
            # The path may by now lead to another file, or the caller may have given none.
            self._source = self._source or File(f"/proc/self/fd/{self._file.fileno()}")
            for batch in _batches(devices, self._large):
                extents = []
                for name in batch:
                    view = _new_storage(self._large[name], devices[name])
                    storages[name] = view.owner
                    extents.append(Extent(self._source, self._offset(name), view.nbytes, view))
                transfers.add(read_extents(extents))
            nbytes = sum(transfer.wait().bytes for transfer in transfers)
        except FAILURES as error:
            self._has_failed = True
            tally.not_sped_up(WHAT, f"the read failed with {type(error).__name__}")
            return {}
        finally:
            abandon(transfers)
        tally.sped_up(WHAT, nbytes, time.perf_counter() - started)
        return storages


def _batches(devices: Mapping[str, int], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """The names for each transfer, which serves one device."""
    batches: dict[int, list[str]] = {}
    totals: Counter[int] = Counter()
    for name, device in devices.items():
        batches.setdefault(device, []).append(name)
        totals[device] += sizes[name]
        if totals[device] >= _TRANSFER_BYTES:
            del totals[device]
            yield batches.pop(device)
    yield from batches.values()


def saved_locations(pickled: bytes) -> dict[str, str]:
    """The device that each record was saved from. Nothing in the pickle is run.

    A storage is named by the tuple ("storage", type, key, location, size), so its key and location
    are the last two strings before the opcode that loads it.
    """
    locations: dict[str, str] = {}
    memo: dict[object, str | None] = {}
    top: str | None = None
    strings = ("", "")
    with contextlib.suppress(ValueError):  # PyTorch reports a damaged pickle itself.
        for opcode, argument, _ in pickletools.genops(pickled):
            if opcode.name.endswith(("PUT", "MEMOIZE")):
                memo[len(memo) if argument is None else argument] = top
                continue
            if opcode.name == "BINPERSID":
                locations.setdefault(f"data/{strings[0]}", strings[1])
            top = memo.get(argument) if opcode.name.endswith("GET") else None
            if "UNICODE" in opcode.name:
                top = argument
            if top is not None:
                strings = (strings[1], top)
    return locations


def _restores_plainly(reader: Any) -> bool:
    """Whether nothing that expects a storage on the host sees it before it is moved to its GPU."""
    serialization = torch.serialization
    if reader.has_record("byteorder"):
        is_swapped = reader.get_record("byteorder") != sys.byteorder.encode()
    else:
        is_swapped = serialization.get_default_load_endianness() == serialization.LoadEndianness.BIG
    # These two are PyTorch's own, for the host and for CUDA. A program may register others.
    priorities = [priority for priority, *_ in serialization._package_registry if priority <= 20]
    return priorities == [10, 20] and not is_swapped


def _device_of(location: object) -> int | None:
    if location == "cpu":
        return HOST
    if isinstance(location, str) and re.fullmatch(r"cuda(:\d+)?", location):
        with contextlib.suppress(RuntimeError, AssertionError):  # PyTorch will raise it again.
            return int(torch.serialization.validate_cuda_device(location))
    return None


def _new_storage(nbytes: int, device: int) -> View:
    storage = torch.UntypedStorage(nbytes, device="cpu" if device == HOST else f"cuda:{device}")
    if device == HOST:
        storage = storage[:]  # A slice cannot be resized, and neither can what PyTorch loads there.
        if nbytes >= HOLDS_A_HUGE_PAGE:
            _core.prefer_huge_pages((storage.data_ptr(), nbytes))
    stream = framework_named("torch").current_stream(device)
    return View(storage, storage.data_ptr(), nbytes, "uint8", (nbytes,), device, stream)
