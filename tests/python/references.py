"""Files and values that owe nothing to Headrace."""

import json
import math

import ml_dtypes
import numpy as np
import safetensors

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "complex64": "C64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
"""The types of safetensors whose elements are whole bytes."""

NUMPY_TYPES = [name for name in CODES if not hasattr(ml_dtypes, name)]


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name) if isinstance(name, str) else name)


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def random_array(shape, dtype="float32", seed=0):
    """Any bits, NaNs included, so compare it by `assert_same`."""
    dtype = numpy_type(dtype)
    raw = np.frombuffer(noise(math.prod(shape) * dtype.itemsize, seed), np.uint8).copy()
    return (raw & 1 if dtype.kind == "b" else raw).view(dtype).reshape(shape)


def random_model(count=4, shape=(16, 16), seed=0):
    return {f"layer{i}": random_array(shape, seed=1000 * seed + i) for i in range(count)}


def assert_same(actual, expected):
    """In type, shape and bits."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    has_same_bits = actual.tobytes() == expected.tobytes()  # pytest is slow to explain long bytes.
    assert has_same_bits, f"{actual!r} is not {expected!r}"


def reference_save(arrays, path, metadata=None):
    """By the reference library."""
    specs = {
        name: safetensors.TensorSpec(
            dtype=array.dtype.name,
            shape=array.shape,
            data_ptr=array.ctypes.data,
            data_len=array.nbytes,
        )
        for name, array in arrays.items()
    }
    path.write_bytes(safetensors.serialize(specs, metadata))
    return path


def reference_save_shards(shards, folder, stem="model"):
    """Of a name in several shards, the index gives the last."""
    weight_map = {}
    for number, arrays in enumerate(shards, 1):
        name = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        reference_save(arrays, folder / name)
        weight_map |= dict.fromkeys(arrays, name)
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def reference_load(path):
    """By the reference library, and for a folder by the rules of transformers."""
    if not path.is_dir():
        types = {code: numpy_type(name) for name, code in CODES.items()}
        return {
            name: np.frombuffer(entry["data"], types[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in safetensors.deserialize(path.read_bytes())
        }
    if (path / "model.safetensors").exists():
        return reference_load(path / "model.safetensors")
    weight_map = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {shard: reference_load(path / shard) for shard in set(weight_map.values())}
    return {name: shards[shard][name] for name, shard in weight_map.items()}


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def raw_safetensors(header, data=b""):
    """For what the reference library would not write. `header` is a dict or its text."""
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def split_safetensors(path):
    """The header's text, and the data."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return content[8:end], content[end:]


def raw_npy(header, data=b""):
    """In version 1, padded to 16 bytes as old files are."""
    text = header.encode() + b" " * (-(len(header) + 11) % 16) + b"\n"
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + data


def crc32c(data):
    """From its definition, bit by bit."""
    remainder = 0xFFFFFFFF
    for byte in data:
        remainder ^= byte
        for _ in range(8):
            remainder = (remainder >> 1) ^ (0x82F63B78 if remainder & 1 else 0)
    return remainder ^ 0xFFFFFFFF
