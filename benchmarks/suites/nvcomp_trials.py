"""nvCOMP's side of codec.py: its ANS for 16-bit floats, timed as in native/coder.cpp."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from typing import NamedTuple

import torch

from harness.worker import Values

LAUNCHES = 5
FLOAT16 = 10  # In nvcompType_t.
STATES_PER_LANE = 2  # The faster of its two choices.


class Settings(NamedTuple):
    chunk_size: int
    sub_chunks: int
    histogram_reduction: int = 0
    """The encoder counts one part in two to the power of this."""

    def __str__(self) -> str:
        shape = f"chunk={self.chunk_size >> 10}KiB/{self.sub_chunks}"
        return f"{shape} histogram=1/{1 << self.histogram_reduction}"


class Options(ctypes.Structure):
    """The layout of both nvcompBatchedANSCompressOpts_t and nvcompBatchedANSDecompressOpts_t."""

    _fields_ = (
        ("type_or_backend", ctypes.c_int),
        ("data_type", ctypes.c_int),
        ("max_sub_chunk_count", ctypes.c_uint8),
        ("states_per_lane", ctypes.c_uint8),
        ("histogram_reduction_or_skip_validate", ctypes.c_uint8),
        ("reserved", ctypes.c_char * 53),
    )


def normal_numbers(size: int, device: str) -> torch.Tensor:
    """The bytes of bfloat16 numbers, which are the same in every process."""
    numbers = torch.empty(size // 2, dtype=torch.bfloat16, device=device)
    return numbers.normal_(generator=torch.Generator(device).manual_seed(0)).view(torch.uint8)


def _seconds_of(launch: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch()
    start.record()
    for _ in range(LAUNCHES):
        launch()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / LAUNCHES


def _checked(plain: torch.Tensor, decoded: torch.Tensor, stored: int, seconds: float) -> Values:
    if not torch.equal(decoded, plain):
        raise ValueError("wrong bytes")
    return {"bytes": len(plain), "seconds": seconds, "compression_ratio": len(plain) / stored}


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    """A tensor is passed as its address, and an integer as a size_t."""

    def convert(it: object) -> object:
        if isinstance(it, torch.Tensor):
            return c_void_p(it.data_ptr())
        return c_size_t(it) if isinstance(it, int) else it

    if status := library[f"nvcompBatchedANS{name}"](*map(convert, arguments)):
        raise RuntimeError(f"nvcompBatchedANS{name} gave status {status}")


def _chunks_of(memory: torch.Tensor, step: int) -> torch.Tensor:
    return memory.data_ptr() + torch.arange(0, len(memory), step, device=memory.device)


def batched(way: str, size: int, device: str, settings: Settings) -> Values:
    """The C interface, which launches only the kernels. The decoder validates nothing."""
    from nvidia.libnvcomp import load_library

    library, stream = load_library(), c_void_p(torch.cuda.current_stream().cuda_stream)
    chunk, count = settings.chunk_size, size // settings.chunk_size
    shared = (0, FLOAT16, settings.sub_chunks, STATES_PER_LANE)
    encoding, decoding = Options(*shared, settings.histogram_reduction), Options(*shared, 1)
    room, encoding_temp, decoding_temp = c_size_t(), c_size_t(), c_size_t()
    _call(library, "CompressGetMaxOutputChunkSize", chunk, encoding, byref(room))
    _call(
        library, "CompressGetTempSize", count, chunk, encoding, byref(encoding_temp), size, stream
    )
    _call(
        library, "DecompressGetTempSize", count, chunk, decoding, byref(decoding_temp), size, stream
    )
    stride = (room.value + 255) // 256 * 256
    plain = normal_numbers(size, device)
    decoded, stored = plain.new_zeros(size), plain.new_zeros(count * stride)
    temp = plain.new_empty(max(encoding_temp.value, decoding_temp.value))
    sources, targets = _chunks_of(plain, chunk), _chunks_of(decoded, chunk)
    blocks = _chunks_of(stored, stride)
    sizes, stored_sizes, decoded_sizes = (torch.full_like(blocks, chunk) for _ in range(3))
    statuses = torch.zeros_like(blocks, dtype=torch.int32)

    def encode() -> None:
        inputs, outputs = (sources, sizes, chunk), (blocks, stored_sizes, encoding, statuses)
        _call(library, "CompressAsync", *inputs, count, temp, len(temp), *outputs, stream)

    def decode() -> None:
        inputs = (blocks, stored_sizes, sizes, decoded_sizes)
        outputs = (targets, decoding, statuses)
        _call(library, "DecompressAsync", *inputs, count, temp, len(temp), *outputs, stream)

    seconds = {"encode": _seconds_of(encode), "decode": _seconds_of(decode)}
    return _checked(plain, decoded, int(stored_sizes.sum()), seconds[way])


def with_checksums(way: str, size: int, device: str, settings: Settings) -> Values:
    """The Python interface, with its buffers and configurations made before the clock starts."""
    from nvidia import nvcomp

    with torch.cuda.stream(torch.cuda.Stream()):
        stream = torch.cuda.current_stream().cuda_stream
        codec = nvcomp.Codec(
            algorithm="ANS",
            data_type="<f2",
            device_id=torch.cuda.current_device(),
            cuda_stream=stream,
            uncomp_chunk_size=settings.chunk_size,
            max_sub_chunk_count=settings.sub_chunks,
            histogram_reduction_log2=settings.histogram_reduction,
            checksum_policy=nvcomp.ChecksumPolicy.COMPUTE_AND_VERIFY,
        )
        plain = normal_numbers(size, device)
        source, encoding = nvcomp.as_array(plain, stream), codec.compression_config(size)
        stored = codec.encode(source, compression_config=encoding)
        decoded, decoding = torch.zeros_like(plain), codec.decompression_config(stored)

        def encode() -> object:
            return codec.encode(source, out=stored, compression_config=encoding)

        def decode() -> object:
            return codec.decode(stored, out=decoded, decompression_config=decoding)

        seconds = _seconds_of(encode if way == "encode" else decode)
        decode()
        return _checked(plain, decoded, stored.buffer_size, seconds)
