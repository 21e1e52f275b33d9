"""What Headrace finds in folders, indexes and files, beside what other libraries find there."""

import gzip
import io
import json
import pickle
import tarfile
import zipfile

import ml_dtypes
import numpy as np
import pytest
import scipy.io
import torch
from places import assert_same_model
from references import assert_same, random_array, random_model, raw_npy, reference_save

import headrace as hr

A, B, C = (random_array((2, 3), seed=seed) for seed in range(3))


def write_shards(folder, shards, weight_map=None, index="model.safetensors.index.json"):
    for name, arrays in shards.items():
        reference_save(arrays, folder / name)
    if weight_map is not None:
        (folder / index).write_text(json.dumps({"weight_map": weight_map}))


def test_the_index_decides_only_between_copies(folder):
    shards = {"2": {"a": A, "copy": B, "moved": C}, "1": {"a": C, "b": B, "copy": C}}
    write_shards(folder, shards, {"b": "1", "a": "1", "moved": "1", "copy": "2"})
    assert_same_model(hr.load(folder), {"b": B, "a": C, "moved": C, "copy": B})


@pytest.mark.parametrize("call", [hr.load, hr.iter_tensors, hr.inspect])
def test_an_entry_with_no_tensor_warns_whoever_takes_the_whole_model(folder, call):
    write_shards(folder, {"1": {"a": A}}, {"a": "1", "lost": "1"})
    with pytest.warns(UserWarning, match="without 'lost'.*no shard holds it") as caught:
        call(folder)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_an_entry_with_no_tensor_fails_only_a_load_that_names_it(folder):
    write_shards(folder, {"1": {"a": A}}, {"a": "1", "lost": "1"})
    assert_same_model(hr.load(folder, names=["a"]), {"a": A})
    with pytest.raises(hr.NoTensorError, match="'lost' in '1', but no shard holds it"):
        hr.load(folder, names=["lost"])
    with pytest.raises(hr.ArgumentError, match="2 tensors, and none was named"):
        hr.chunks(folder)


@pytest.mark.parametrize(
    "text",
    [
        '{"metadata": {"loss": NaN, "range": [-Infinity, Infinity]}, "weight_map": {"a": "1"}}',
        r'{"weight_map": {"\"NaN\\": "1", "Infinity": "1"}, "metadata": NaN}',
        '{"weight_map": {"a": "gone", "a": "1"}}',
        '{"weight_map": {"b": "gone"}, "weight_map": {"a": "1"}}',
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_index_is_read_as_python_reads_it(folder, text):
    model = dict.fromkeys(json.loads(text)["weight_map"], A)
    reference_save(model, folder / "1")
    (folder / "model.safetensors.index.json").write_text(text)
    assert_same_model(hr.load(folder), model)


@pytest.mark.parametrize(
    ("shard", "index"),
    [
        ("net.fp16-{:05}-of-00002.safetensors", "net.safetensors.index.fp16.json"),
        ("net-{:05}-of-00002.fp16.safetensors", "net.safetensors.fp16.index.json"),
        ("net.fp16-{:05}-of-00002.safetensors", None),
        ("model-{}-of-2.safetensors", None),
    ],
)
def test_the_only_shards_of_a_folder_load_until_a_plain_model_is_there(folder, shard, index):
    first, second = shard.format(1), shard.format(2)
    weight_map = {"a": first, "b": second} if index else None
    write_shards(folder, {first: {"a": A}, second: {"b": B}}, weight_map, index)
    assert_same_model(hr.load(folder), {"a": A, "b": B})
    reference_save({"c": C}, folder / f"{shard.split('-')[0].split('.')[0]}.safetensors")
    assert_same_model(hr.load(folder), {"c": C})


@pytest.mark.parametrize(
    ("stems", "error", "words"),
    [
        (["m-1-of-3", "m-3-of-3"], hr.FormatError, "shard 2 of 3 is missing"),
        (["m-1-of-2", "n-2-of-2"], hr.FormatError, "shard 2 of 2 is missing"),
        (["m-1-of-2", "optimizer"], hr.FormatError, "shard 2 of 2 is missing"),
        (["m-1-of-2", "m.fp16"], hr.FormatError, "shard 2 of 2 is missing"),
        (["m-1-of-1", "m-1-of-2", "m-2-of-2"], hr.ArgumentError, "2 models"),
        (["adapter", "m-1-of-2", "m-2-of-2"], hr.ArgumentError, "2 models"),
        (["m-1-of-2", "m-2-of-2"], hr.FormatError, "'a' too, and there is no index"),
    ],
)
def test_shards_with_no_index_must_be_one_whole_model(folder, stems, error, words):
    write_shards(folder, {f"{stem}.safetensors": {"a": A} for stem in stems})
    with pytest.raises(error, match=words):
        hr.load(folder)


def test_plain_shards_with_no_index_come_before_an_indexed_variant(folder):
    half = "model.fp16-1-of-1.safetensors"
    shards = {"model-1-of-2.safetensors": {"a": A}, "model-2-of-2.safetensors": {"b": B}}
    write_shards(
        folder, shards | {half: {"a": C}}, {"a": half}, "model.safetensors.index.fp16.json"
    )
    assert_same_model(hr.load(folder), {"a": A, "b": B})


@pytest.mark.parametrize("stem", ["model", "unet"])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_the_shards_that_saves_leave_behind_are_no_model(folder, stem, is_indexed):
    leftovers = {
        f"{stem}{end}.safetensors": {"a": B} for end in ("-1-of-2", "2-1-of-1", "3-2-of-2")
    }
    name = "part-1-of-1.safetensors" if is_indexed else f"{stem}.safetensors"
    weight_map = {"a": name} if is_indexed else None
    write_shards(folder, leftovers | {name: {"a": A}}, weight_map, f"{stem}.safetensors.index.json")
    assert_same_model(hr.load(folder), {"a": A})


def test_an_index_that_passes_over_a_shard_warns(folder):
    first, second = (f"model-{number}-of-2.safetensors" for number in (1, 2))
    write_shards(folder, {first: {"a": A}, second: {"b": B}}, {"a": first})
    for options in {}, {"into": {"a": A.copy(), "b": C.copy()}, "strict": False}:
        with pytest.warns(UserWarning, match="only 1 of the 2 shards"):
            hr.load(folder, **options)


def npy_bytes(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_members_of_an_archive_are_chosen_as_numpy_chooses_them(folder, method):
    members = [("bare", A), ("twice.npy", A), ("x", B), ("twice.npy", B), ("x.npy", C)]
    members += [("y.npy", B), ("y", C)]
    with zipfile.ZipFile(folder / "a.npz", "w", method) as archive:
        for name, array in members:
            archive.writestr(name, npy_bytes(array))
    with np.load(folder / "a.npz") as expected:
        assert_same_model(hr.load(folder / "a.npz"), dict(expected))


def test_members_that_cannot_be_loaded_block_only_themselves(folder):
    path = folder / "a.npz"
    np.savez(path, a=A, settings={"depth": 3})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes/", "")
        archive.writestr("notes/read.me", "hi")
    with pytest.warns(UserWarning, match="without 'settings', 'notes/read.me': .*pickle"):
        assert_same_model(hr.load(path), {"a": A})
    for name, words in ("settings", "pickle"), ("notes/read.me", "no array"):
        with pytest.raises(hr.FormatError, match=words):
            hr.load(path, names=[name])


def write_npy(path, descr, shape, data):
    path.write_bytes(
        raw_npy(f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}", data)
    )
    return path


def test_every_spelling_of_a_type_loads_as_in_numpy(folder):
    letters = np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?c"
    names = [name for name, kind in np.sctypeDict.items() if issubclass(kind, np.number | np.bool)]
    spellings = [order + letter for letter in letters for order in ("", "<", ">", "=")]
    spellings += names
    for descr in [*spellings, "bfloat16", "float8_e5m2", "datetime64[ns]", "<timedelta64[s]"]:
        path = write_npy(
            folder / "a.npy", descr, (3,), random_array((3,), np.dtype(descr)).tobytes()
        )
        ours, theirs = hr.load(path, framework="numpy"), np.load(path)
        if ours.dtype.isnative and not theirs.dtype.isnative:
            theirs = theirs.byteswap().view(theirs.dtype.newbyteorder())
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("descr", "shape", "words"),
    [
        ("<f4", "(1,002, 3)", r"shape of whole numbers.*\(1,002, 3\)"),
        ("<float32", "(3,)", "unknown type '<float32'"),
    ],
)
def test_a_header_that_numpy_refuses_is_refused_with_its_flaw(folder, descr, shape, words):
    path = write_npy(folder / "a.npy", descr, shape, bytes(1002 * 3 * 4))
    with pytest.raises(ValueError, match=r"(?i)header|descr"):
        np.load(path)
    with pytest.raises(hr.FormatError, match=f"{words}.*the program that wrote"):
        hr.load(path)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_dtype_names_the_type_of_a_void_array(folder, device, dtype, order):
    array = random_array((5, 3), dtype).copy(order)
    path = folder / "a.npy"
    np.save(path, array)
    assert hr.inspect(path).tensors["a"].dtype != dtype
    assert_same(hr.load(path, dtype=dtype, device=device).numpy(), array)
    assert_same(
        hr.load(path, dtype=dtype, slices=np.s_[1:, ::-2], framework="numpy"), array[1:, ::-2]
    )
    assert hr.load(path, dtype=dtype, framework="torch").dtype == getattr(torch, dtype)
    chunks = hr.chunks(path, dtype=dtype, size=7, framework="numpy")
    assert_same(np.concatenate(list(chunks)), array)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float8_e5m2"])
def test_a_void_array_is_not_taken_for_a_type_that_it_cannot_have(folder, dtype):
    np.save(folder / "a.npy", np.ones(4, ml_dtypes.bfloat16))
    with pytest.raises(hr.UnsupportedError, match="no cast"):
        hr.load(folder / "a.npy", dtype=dtype)


def test_one_dtype_names_the_type_of_an_archives_void_members(folder):
    array = np.array([1.5, 2], ml_dtypes.bfloat16)
    np.savez(path := folder / "m.npz", void=array, plain=array.astype("f4"))
    loaded = hr.load(path, dtype="bfloat16", framework="numpy")
    assert_same_model(loaded, {"void": array, "plain": array})
    with pytest.raises(hr.UnsupportedError, match=r"dtype=\{name: 'bfloat16'\}"):
        hr.load(path, dtype="float16", framework="torch")


def walk(path, **options):
    return np.concatenate(list(hr.chunks(path, framework="numpy", **options)))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_chunks_know_a_model_under_another_name(folder, suffix):
    hr.save(A if suffix == ".npy" else {"a": A}, folder / f"a{suffix}")
    blob = (folder / f"a{suffix}").rename(folder / "blob")
    assert_same(walk(blob), A)
    assert walk(blob, raw=True).tobytes() == blob.read_bytes()
    with pytest.raises(hr.ArgumentError, match="set `raw`"):
        walk(blob, offset=8)

    (folder / "plain").write_bytes(A.tobytes())
    with pytest.raises(hr.ArgumentError, match="has a header"):
        walk([folder / "plain", blob], dtype="float32")
    with pytest.raises(hr.FormatError, match="plain"):
        walk([blob, folder / "plain"], dtype="float32")


def test_chunks_take_file_urls(folder):
    hr.save({"a": A}, model := folder / "my model")
    A.tofile(plain := folder / "my bytes")
    assert_same(walk(model.as_uri()), A)
    for raw in None, True:
        assert walk(plain.as_uri(), raw=raw).tobytes() == A.tobytes()


@pytest.mark.parametrize("size", [512, 1024, 2**17])
@pytest.mark.parametrize("start", [b"", b'{"note": 1}'])
def test_hdf5_is_known_behind_a_user_block(folder, size, start):
    path = folder / "data.bin"
    path.write_bytes(start.ljust(size, b"\0") + b"\x89HDF\r\n\x1a\n" + bytes(88))
    for call in hr.load, hr.chunks:
        with pytest.raises(hr.FormatError, match="it is an HDF5"):
            call(path)
    path.write_bytes(bytes(8) + path.read_bytes())
    assert walk(path).tobytes() == path.read_bytes()


def write_netcdf(path):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("x", 6)
        file.createVariable("a", "f", ["x"])[:] = A.ravel()


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))


FOREIGN = {
    "NetCDF": write_netcdf,
    "MATLAB": lambda path: scipy.io.savemat(path, {"a": A}, appendmat=False),
    "HDF5": lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(88)),
    "GGUF": lambda path: path.write_bytes(b"GGUF\3" + bytes(19)),
    "gzip": lambda path: path.write_bytes(gzip.compress(npy_bytes(A))),
    "tar": write_tar,
    "pickle": lambda path: path.write_bytes(pickle.dumps({"a": [1.0]}, protocol=4)),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_another_format_is_named_and_is_raw_only_on_request(folder, name):
    path = folder / "data.bin"
    FOREIGN[name](path)
    for call in hr.load, lambda path: hr.matmul(path, path):
        with pytest.raises(hr.FormatError, match=f"it is an? {name}"):
            call(path)
    with pytest.raises(hr.FormatError, match=f"it is an? {name}.*set `raw`"):
        hr.chunks(path)
    assert walk(path, raw=True).tobytes() == path.read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        np.array([5, 123, 7], "<i8").tobytes(),
        np.array([640, 11], "<u2").tobytes(),
        b'{"text": "one line of many"}\n',
        b"<doc>text</doc>",
        bytes(600),
    ],
    ids=["a length and a brace", "a pickle's start", "JSON lines", "markup", "zeros"],
)
def test_data_that_only_resembles_a_format_stays_raw(folder, content):
    (folder / "data").write_bytes(content)
    assert walk(folder / "data").tobytes() == content


def test_plain_integers_are_not_called_a_cut_download(folder):
    np.arange(1000, 1100).tofile(folder / "tokens")
    with pytest.raises(hr.FormatError, match="not a safetensors"):
        hr.load(folder / "tokens")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_without_its_metadata_is_named(folder):
    import torch.distributed.checkpoint as dcp

    dcp.save(
        {name: torch.from_numpy(it) for name, it in random_model().items()}, checkpoint_id=folder
    )
    (folder / ".metadata").unlink()
    for path in folder, *folder.glob("*.distcp"):
        with pytest.raises(hr.FormatError, match=r"torch\.distributed\.checkpoint.*\.metadata"):
            hr.load(path)
