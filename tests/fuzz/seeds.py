"""Writes each fuzzer's first inputs. Usage: seeds.py FOLDER LIBNVRTC"""

import ctypes
import io
import json
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy

STORED = Path(__file__).resolve().parents[1] / "stored/0.1"
KERNELS = b"""
struct Pair { double a; int b[3]; };
__constant__ float weights[4];
__device__ int calls;
__device__ __noinline__ void count() { ++calls; }
__global__ void weigh(float* x, float by, Pair pair) { *x *= weights[pair.b[1]] * by; }
extern "C" __global__ void plain(short number) { if (number) count(); }
"""


def compiled(nvrtc, kind, architecture):
    """`kind` is "PTX" or "CUBIN"."""

    def call(name, *arguments):
        if status := getattr(nvrtc, f"nvrtc{name}")(*arguments):
            sys.exit(f"nvrtc{name} failed with status {status}")

    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    call("CreateProgram", ctypes.byref(program), KERNELS, b"seed.cu", 0, None, None)
    call("CompileProgram", program, 1, (ctypes.c_char_p * 1)(f"-arch={architecture}".encode()))
    call(f"Get{kind}Size", program, ctypes.byref(size))
    code = ctypes.create_string_buffer(size.value)
    call(f"Get{kind}", program, code)
    return code.raw


def fatbin(*members, compressed_size=0):
    """NVRTC makes no fatbins, so this packs its code with the headers that nvcc writes."""
    packed = b""
    for code in members:
        kind = 2 if code.startswith(b"\x7fELF") else 1
        header = struct.pack("<HHIQIIHHI", kind, 0x101, 64, len(code), compressed_size, 0, 8, 8, 80)
        packed += header.ljust(64, b"\0") + code
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(packed)) + packed


def code_seeds(nvrtc):
    ptx = compiled(nvrtc, "PTX", "compute_80")
    # Cubins for Blackwell have a newer ELF header.
    cubins = [compiled(nvrtc, "CUBIN", chip) for chip in ("sm_80", "sm_100")]
    return {
        "cubin": cubins,
        "fatbin": [fatbin(cubins[0], ptx), fatbin(ptx), fatbin(b"packed", compressed_size=6)],
        "ptx": [ptx.rstrip(b"\0")],
    }


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def stored(pattern):
    return [path.read_bytes() for path in sorted(STORED.rglob(pattern))]


def tensor_seeds():
    arrays = {"a": np.ones((2, 3), "f4"), "é": np.ones((0, 2), "i8"), "c": np.array(True)}
    records = np.zeros(2, [("a", "U2", (2,)), ("b", [("c", "M8[s]")])])
    index = {"metadata": {"total_size": 1}, "weight_map": {"a": "one", "b": "sub/./two.."}}
    compressed = sorted(STORED.parent.rglob("*.hrz"))
    return {
        "hrz": [path.read_bytes() for path in compressed],
        "npy": [saved(np.save, np.ones((2, 3), ">c8", order="F")), saved(np.save, records)],
        "safetensors": [safetensors.numpy.save(arrays, {"k": "v"}), *stored("*.safetensors")],
        "shard_index": [json.dumps(index).encode()],
        "zip": [saved(np.savez_compressed, **arrays), *stored("*.npz")],
    }


def codec_seeds():
    """codec.cpp says what the first seven bytes choose."""

    def seed(type_bits, size, rest):
        return bytes([type_bits]) + (size - 1).to_bytes(3, "little") + b"\x40\0\1" + rest

    weights = np.random.default_rng(0).normal(size=200)
    types = {0: "i1", 5: "f2", 6: "f4", 7: "f8", 3: "i8"}
    plain = [seed(bits, 5000, (9 * weights).astype(name).tobytes()) for bits, name in types.items()]
    # One row, of a constant plane and a coded one.
    header = struct.pack("<4B8B8H", 2, 1, 1, 2, 3, 1, *[0] * 6, 64, *[0] * 7)
    block = header + struct.pack("<I", 1 << 19) * 32 + struct.pack("<BHBH", 127, 0, 128, 2048)
    return {"codec": [*plain, seed(5, 256, block), seed(1, 40000, b"\0\0\0\1\2")]}


def pytorch_seeds():
    """From files that PyTorch wrote, since the fuzzers run without it."""
    paths = sorted(Path(__file__).with_name("pytorch").glob("*.pt"))
    archives = map(zipfile.ZipFile, filter(zipfile.is_zipfile, paths))
    return {
        "distcp": [(Path(__file__).with_name("pytorch") / "distcp.metadata").read_bytes()],
        "pickle": [archive.read(archive.namelist()[0]) for archive in archives],
        "pytorch": [path.read_bytes() for path in paths],
    }


REMOTE_SEEDS = {
    # http_reply.cpp says what each line is.
    "http_reply": [
        b"206\nbytes 0-1023/146515\n1024\nidentity\n\n\n",
        b"200\nBytes 1-9223372036854775806/9223372036854775807\n5\nGZIP\nus-east-1\n\n",
        b'429\n\n\n\n\n"api";r=3;t=1, "resolvers";r=0;t=55\n',
        b"400\n\n\n\n\n\n<Error><Code>RequestTimeout</Code><Region>eu-west-1</Region></Error>",
    ],
    "url": [
        b"https://me:p@ss@models.example:443/a@b/model.safetensors?signature=x#part",
        b"HTTP:/me:pa/ss@[::1]:8/folder/",
        b"s3://bucket/what?#",
        b"htps//me:pw@host\\a?token=x",
        b"/home/https:/host/a?signature=x",
    ],
}

if __name__ == "__main__":
    root, library = sys.argv[1:]
    all_seeds = code_seeds(ctypes.CDLL(library)) | tensor_seeds() | pytorch_seeds() | REMOTE_SEEDS
    for fuzzer, seeds in (all_seeds | codec_seeds()).items():
        (folder := Path(root, fuzzer)).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            (folder / f"seed-{number}").write_bytes(seed)
