"""Chunked arrays, against what zarr and h5py write and read."""

import itertools
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import h5py
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from indices import assert_equal, assert_reads, indices_of
from machine import IS_STRESS, MIB
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
)
from zarr.codecs import numcodecs as wrapped

import headrace as hr

pytestmark = pytest.mark.filterwarnings(
    "ignore:Numcodecs codecs are not", "ignore:The data type", "ignore:Combining a"
)

ARRAY = np.arange(23 * 5 * 7, dtype=np.float32).reshape(23, 5, 7)
CHUNKS = (8, 3, 4)
SOME_INDICES = (..., np.s_[20:2:-3, 1:, ::2], [22, 0, 9, 0], np.s_[[8, 7], 4])


def write_zarr(path, array=ARRAY, **options):
    options = {"chunks": CHUNKS, "dtype": array.dtype} | options
    zarr.create_array(path, shape=array.shape, **options)[...] = array
    return path


def write_hdf5(path, array=ARRAY, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        file.create_dataset("group/x", data=array, **options)
    return path


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    for number, (part, chunks) in enumerate(
        zip(np.split(ARRAY, [9, 14]), [CHUNKS, None, (1, 5, 2)], strict=True)
    ):
        write_hdf5(folder / f"{number}.h5", part, chunks=chunks)
    transposed = {"filters": [TransposeCodec(order=(1, 2, 0))]}
    return {
        "zarr": hr.open_array(
            write_zarr(folder / "a", chunks=(2, 2, 3), shards=(8, 4, 6), **transposed)
        ),
        "hdf5": hr.open_array(write_hdf5(folder / "a.nc", chunks=(1, 1, 2), compression="gzip")),
        "two": hr.open_array(
            [folder / "0.h5", write_hdf5(folder / "b.nc", ARRAY[9:], chunks=(3, 2, 7))]
        ),
        "joined": hr.open_array(folder / "*.h5"),
    }


@pytest.mark.unsanitized
@pytest.mark.parametrize("store", ["zarr", "hdf5", "joined"])
@settings(max_examples=40)
@given(index=indices_of(ARRAY.shape), dtype=st.sampled_from([None, "float64", "int16"]))
def test_any_index_gives_what_numpy_gives(stores, device, store, index, dtype):
    assert_reads(stores[store], ARRAY, index, device, dtype)


ZARR_OPTIONS = {
    "plain": lambda: {"compressors": None},
    "gzip": lambda: {"compressors": [GzipCodec(), Crc32cCodec()]},
    "blosc": lambda: {"compressors": BloscCodec(cname="zstd", shuffle="bitshuffle")},
    "big-endian": lambda: {"serializer": BytesCodec(endian="big")},
    "transposed twice": lambda: {
        "filters": [TransposeCodec(order=(1, 2, 0)), TransposeCodec(order=(1, 0, 2))]
    },
    "numcodecs": lambda: {
        "compressors": [
            wrapped.Shuffle(elementsize=3),
            wrapped.CRC32(),
            wrapped.Zlib(),
            wrapped.Fletcher32(),
        ]
    },
    "dotted keys": lambda: {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "old keys": lambda: {"chunk_key_encoding": {"name": "v2", "separator": "."}},
    "index first": lambda: {
        "compressors": None,
        "serializer": ShardingCodec(
            chunk_shape=(4, 3, 2), index_location="start", index_codecs=[BytesCodec(endian="big")]
        ),
    },
    "2": lambda: {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "2, Fortran": lambda: {"zarr_format": 2, "order": "F", "dtype": ">f4", "fill_value": None},
    "2, nested": lambda: {
        "zarr_format": 2,
        "filters": [numcodecs.Shuffle(4), numcodecs.Adler32()],
        "compressors": numcodecs.GZip(),
        "chunk_key_encoding": {"name": "v2", "separator": "/"},
    },
}


@pytest.mark.parametrize("kind", ZARR_OPTIONS)
def test_each_encoding_of_zarr_is_read(folder, kind):
    x = hr.open_array(write_zarr(folder / "x", **ZARR_OPTIONS[kind]()))
    for index in SOME_INDICES:
        assert_equal(x[index], ARRAY[index])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": ">f4"},
        {"chunks": CHUNKS},
        {
            "chunks": CHUNKS,
            "dtype": ">f4",
            "compression": "gzip",
            "shuffle": True,
            "fletcher32": True,
        },
        {"chunks": CHUNKS, "maxshape": (None, 5, None), "file_options": {"libver": "latest"}},
        {"chunks": CHUNKS, "compression": "gzip", "file_options": {"userblock_size": 1024}},
        {"file_options": {"userblock_size": 512}},
    ],
)
def test_each_encoding_of_hdf5_is_read(folder, options):
    x = hr.open_array(write_hdf5(folder / "x.h5", **options), name="/group/x")
    for index in SOME_INDICES:
        assert_equal(x[index], ARRAY[index])


@pytest.mark.parametrize(
    ("number", "codec"), [(32015, numcodecs.Zstd()), (32001, numcodecs.Blosc())]
)
def test_hdf5_chunks_may_have_a_plugin_s_filter_or_skip_it(folder, number, codec):
    array = ARRAY[:2].astype(">f4")
    with h5py.File(folder / "x.h5", "w") as file:
        options = {"chunks": (1, 5, 7), "compression": number, "allow_unknown_filter": True}
        dataset = file.create_dataset("x", array.shape, array.dtype, **options)
        dataset.id.write_direct_chunk((0, 0, 0), codec.encode(array[0]))
        dataset.id.write_direct_chunk((1, 0, 0), array[1].tobytes(), filter_mask=1)
    assert_equal(hr.open_array(folder / "x.h5")[...], array)


def test_hdf5_may_be_compact_unwritten_empty_or_filtered_as_netcdf_does(folder):
    compact, netcdf = (h5py.h5p.create(h5py.h5p.DATASET_CREATE) for _ in range(2))
    compact.set_layout(h5py.h5d.COMPACT)
    netcdf.set_fletcher32()
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("compact", data=ARRAY.astype(">f8"), dcpl=compact)
        file.create_dataset(
            "netcdf", data=ARRAY.astype("f8"), dcpl=netcdf, shuffle=True, compression=1
        )
        file.create_dataset("unwritten", (4, 3), ">i2", fillvalue=7)
        file.create_dataset("empty", (0, 3), "f4")
        file.create_dataset("sparse", (9, 4), ">i4", chunks=(2, 3), fillvalue=-5)[3] = 1
        expected = {name: dataset[...] for name, dataset in file.items()}
    for name, array in expected.items():
        assert_equal(hr.open_array(folder / "x.h5", name=name)[...], array)


@pytest.mark.parametrize("options", [{}, {"shards": (4, 6)}, {"zarr_format": 2}])
def test_zarr_chunks_that_were_never_written_have_the_fill_value(folder, options):
    array = zarr.create_array(
        folder, shape=(9, 4), chunks=(2, 3), dtype=">f8", fill_value=np.nan, **options
    )
    array[3] = 1
    assert_equal(hr.open_array(folder)[...], array[...])


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "float16", ">c16", "S3", [("a", "u1"), ("b", ">f8")]]
)
def test_types_of_any_size_are_read(folder, dtype):
    array = (ARRAY[:9] % 200).astype(int).astype(dtype)
    hdf5 = write_hdf5(folder / "x.h5", array, chunks=CHUNKS, shuffle=True)
    for path in (hdf5, write_zarr(folder / "x", array, zarr_format=2, order="F")):
        assert_equal(hr.open_array(path)[::-2, 1:], array[::-2, 1:])


@pytest.mark.parametrize("chunks", [(300, 1000), (700, 333), (5, 1000), (700, 3)])
def test_chunks_larger_and_smaller_than_a_task_are_read_on_many_threads(folder, device, chunks):
    array = np.arange(700_000, dtype=np.float32).reshape(700, 1000)
    path = write_hdf5(folder / "x.h5", array, chunks=chunks)
    x = hr.open_array(path, engine=hr.Engine(threads=4, staging_limit="5MiB"))
    rows = np.random.default_rng(0).integers(0, 700, 200)
    for index, dtype in [
        (..., None),
        (np.s_[::-1, 1:], "float64"),
        (rows, None),
        (np.s_[:, 5], None),
    ]:
        assert_reads(x, array, index, device, dtype)


@pytest.mark.parametrize("version", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [(23, None, 7), (40, 11, None), (23, None, None)])
@pytest.mark.parametrize("written", [..., np.s_[:8, :3], np.s_[8:16, 3:, :4], np.s_[:0]])
def test_hdf5_may_grow_along_any_axis(folder, version, maxshape, written):
    with h5py.File(folder / "x.h5", "w", libver=version) as file:
        dataset = file.create_dataset("x", ARRAY.shape, "f4", chunks=CHUNKS, maxshape=maxshape)
        dataset[written] = ARRAY[written]
        expected = dataset[...]
    assert_equal(hr.open_array(folder / "x.h5")[...], expected)


def serve(web, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            web.put(str(path.relative_to(folder)), path.read_bytes())


def test_both_are_read_behind_urls(folder, web, device):
    array = ARRAY.copy()
    array[:8] = 0  # These chunks are not written.
    zarr.create_group(folder / "my data")
    write_zarr(folder / "my data/x", array)
    write_zarr(folder / "shards", array, shards=(16, 6, 8))
    write_hdf5(folder / "x.h5", array, compression="gzip")
    serve(web, folder)
    for url, name in [
        (f"{web.origin}/my%20data?key=1", "x"),
        (f"{web.origin}/shards/", None),
        (f"{web.origin}/x.h5", None),
    ]:
        assert_reads(hr.open_array(url, name=name), array, np.s_[::-1], device)
    assert all(each.target.endswith("?key=1") for each in web.requests if "my" in each.target)


def test_a_group_s_arrays_are_found_by_name(folder):
    group = zarr.create_group(folder / "g")
    group.create_array("inner/x", data=ARRAY)
    assert_equal(pickle.loads(pickle.dumps(hr.open_array(folder / "g")))[3], ARRAY[3])
    group.create_array("y", data=ARRAY[0])
    with h5py.File(write_hdf5(folder / "g.h5"), "a") as file:
        file["y"] = ARRAY[0]
        file["group/alias"], file["z"] = h5py.SoftLink("x"), h5py.SoftLink("/z")
    assert_equal(hr.open_array(folder / "g.h5", name="group/alias")[...], ARRAY)
    for path in (folder / "g", folder / "g.h5"):
        assert_equal(hr.open_array(path, name="y")[...], ARRAY[0])
        with pytest.raises(ValueError, match=r"2 arrays.*/x', 'y'"):
            hr.open_array(path)
        with pytest.raises(KeyError, match=r"'z'.*'y'"):
            hr.open_array(path, name="z")
        with pytest.raises(ValueError, match="float32, not int8"):
            hr.open_array(path, name="y", dtype="int8")


def test_netcdf_s_dimensions_are_not_taken_for_its_variables(folder):
    with h5py.File(folder / "x.nc", "w") as file:
        for name, size in zip("tyx", ARRAY.shape, strict=True):
            label = f"This is a netCDF dimension but not a netCDF variable.{size:10}"
            file.create_dataset(name, (size,), ">f4").make_scale(label)
        file["_nc4_non_coord_x"] = ARRAY
    for name in (None, "x", "/x"):
        assert_equal(hr.open_array(folder / "x.nc", name=name)[...], ARRAY)
    with pytest.raises(KeyError, match=r"no dataset 'y'. Its names: 'x'\."):
        hr.open_array(folder / "x.nc", name="y")


def test_what_is_not_supported_is_named(folder):
    write_zarr(folder / "lzma", zarr_format=2, compressors=numcodecs.LZMA())
    write_zarr(folder / "delta", filters=[wrapped.Delta(dtype="f4")])
    document = json.loads((write_zarr(folder / "novel") / "zarr.json").read_text())
    document["codecs"].append({"name": "novel"})
    (folder / "novel/zarr.json").write_text(json.dumps(document))
    for name in ("lzma", "delta", "novel"):
        with pytest.raises(hr.UnsupportedError, match=f"codec '{name}'"):
            hr.open_array(folder / name)

    narrow = h5py.h5t.STD_I32LE.copy()
    narrow.set_precision(24)
    with h5py.File(folder / "x.h5", "w") as file:
        file.create_dataset("lzf", data=ARRAY, compression="lzf")
        file["text"] = ["a", "bc"]
        file["link"] = h5py.ExternalLink(write_hdf5(folder / "other.h5"), "group")
        file["soft"] = h5py.SoftLink("/link/x")
        file["group/x"] = ARRAY + 1
        file.create_dataset("outside", (4,), "u1", external=[(folder / "other.h5", 0, 4)])
        h5py.h5d.create(file.id, b"narrow", narrow, h5py.h5s.create_simple((3,)))
    for name, words in [
        ("lzf", "filter 'lzf'"),
        ("text", "fixed size"),
        ("link/x", "another file"),
        ("soft", "another file"),
        ("outside", "other files"),
        ("narrow", "only HDF5"),
    ]:
        with pytest.raises(hr.UnsupportedError, match=words):
            hr.open_array(folder / "x.h5", name=name)


@pytest.mark.parametrize(
    ("options", "damage", "words"),
    [
        ({}, lambda data: data[:-3], "zstd cannot"),
        ({}, lambda data: numcodecs.Zstd().encode(bytes(8)), "decodes to 8 bytes"),
        ({}, lambda data: numcodecs.Zstd().encode(bytes(1 << 20)), "zstd cannot"),
        ({}, lambda data: b"", "cannot have 0 bytes"),
        ({"compressors": GzipCodec()}, lambda data: data[:-3], "zlib cannot"),
        ({"compressors": BloscCodec()}, lambda data: data[:-3], "Blosc"),
        ({"compressors": Crc32cCodec()}, lambda data: b"x" + data[1:], "its checksum"),
        ({"shards": (16, 3, 4)}, lambda data: data[:-1], "index is damaged"),
    ],
)
def test_a_damaged_chunk_is_an_error_that_names_its_file(folder, options, damage, words):
    chunk = write_zarr(folder, **options) / "c/0/1/0"
    chunk.write_bytes(damage(chunk.read_bytes()))
    x = hr.open_array(folder)
    with pytest.raises(hr.ChecksumError, match=f"c/0/1/0.*{words}"):
        x[...]
    assert_equal(x[16:], ARRAY[16:])


def test_hdf5_s_checksum_is_checked_unless_that_is_turned_off(folder):
    path = write_hdf5(folder / "x.h5", chunks=(1, 5, 7), fletcher32=True)
    path.write_bytes(path.read_bytes().replace(ARRAY[4].tobytes(), ARRAY[5].tobytes()))
    with pytest.raises(hr.ChecksumError, match=r"chunk \[4, 0, 0\]"):
        hr.open_array(path)[4]
    assert_equal(hr.open_array(path).read(4, verify=False).numpy(), ARRAY[5])


def test_damaged_metadata_is_an_error(folder):
    path = write_hdf5(folder / "x.h5")
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(hr.FormatError, match="h5py cannot read"):
        hr.open_array(path)
    document = write_zarr(folder / "x") / "zarr.json"
    good = document.read_text()
    huge = json.loads(good)
    huge["chunk_grid"]["configuration"]["chunk_shape"] = [1 << 40] * 3
    for text in ("{", "{}", good.replace("float32", "float33"), json.dumps(huge)):
        document.write_text(text)
        with pytest.raises(hr.FormatError, match=r"zarr\.json"):
            hr.open_array(folder / "x")


def test_an_array_that_is_gone_or_changed_gives_no_values(folder):
    gone = hr.open_array(write_zarr(folder / "x"))
    changed = hr.open_array(write_hdf5(folder / "x.h5", chunks=CHUNKS))
    retyped = hr.open_array(write_zarr(folder / "y"))
    shutil.rmtree(folder / "x")
    write_hdf5(folder / "x.h5", np.tile(ARRAY, 2), chunks=CHUNKS)
    write_zarr(folder / "y", dtype="int32", overwrite=True)
    for array in (gone, changed, retyped):
        with pytest.raises(hr.FileChangedError):
            array[0]


def shard_versions(size):
    """Two shards of one length, whose two chunks lie in opposite orders. No checksum guards them.

    Chunk c of version v is filled with 2v + c, so an index of the other version gives wrong values.
    """
    chunks = [bytes([value]) * size for value in range(4)]
    return [
        chunks[0] + chunks[1] + np.array([0, size, size, size], "<u8").tobytes(),
        chunks[3] + chunks[2] + np.array([size, size, 0, size], "<u8").tobytes(),
    ]


def write_one_shard(path, size):
    codec = ShardingCodec(chunk_shape=(1, size), index_codecs=[BytesCodec()])
    array = np.ones((2, size), np.uint8)
    write_zarr(path, array, chunks=array.shape, serializer=codec, compressors=None)
    return path / "c/0/0"


@pytest.mark.parametrize("size", [1000, 5 * MIB])
def test_a_shard_that_is_replaced_during_reads_gives_whole_chunks_of_either_version(folder, size):
    shard, versions = write_one_shard(folder, size), shard_versions(size)
    shard.write_bytes(versions[0])
    array = hr.open_array(folder)

    def read():
        for _ in range(300 if IS_STRESS else 10):
            for chunk, values in enumerate(array[...]):
                assert values.min() == values.max() in (chunk, 2 + chunk)

    with ThreadPoolExecutor(1) as pool:
        reader, contents = pool.submit(read), itertools.cycle(versions)
        while not reader.done():
            (folder / "next").write_bytes(next(contents))
            (folder / "next").replace(shard)
        reader.result()


def test_a_shard_on_a_server_that_is_replaced_after_its_index_was_read_is_an_error(folder, web):
    old, new = shard_versions(MIB)
    write_one_shard(folder / "x", MIB).write_bytes(old)
    serve(web, folder)

    def replace_after_the_index(request, reply):
        if reply.body.endswith(old[-32:]):
            web.put(request.name, new)

    web.meddle = replace_after_the_index
    with pytest.raises(hr.FileChangedError):
        hr.open_array(f"{web.origin}/x")[...]


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["pinned", "cufile-compat"])
def test_a_route_that_needs_plain_bytes_cannot_be_forced(stores, route):
    with pytest.raises(hr.UnsupportedError, match="was forced"):
        stores["zarr"].read(device="cuda:0", route=route)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("window", [0, 2000, "1MB"])
def test_batches_have_each_row_once(stores, device, shuffle, window):
    options = {"shuffle": shuffle, "shuffle_window": window, "device": device, "with_rows": True}
    seen = []
    for rank in range(2):
        for rows, batch in hr.batches(stores, 3, rank=rank, ranks=2, read_ahead=9000, **options):
            seen += rows
            for tensor in batch.values():
                assert_equal(tensor.numpy(), ARRAY[rows])
    assert sorted(seen) == list(range(23))


@pytest.mark.parametrize("window", ["32KiB", "1MiB"])
def test_a_shuffled_epoch_decodes_each_chunk_about_once_and_resumes(folder, web, window):
    array = np.arange(1, 1 + 400 * 64, dtype=np.int32).reshape(400, 64)
    write_zarr(folder / "x", array, chunks=(8, 64))
    serve(web, folder)
    x = hr.open_array(f"{web.origin}/x", engine=hr.Engine(threads=2))
    loader = hr.batches(x, 16, shuffle=True, shuffle_window=window, read_ahead=0, with_rows=True)
    web.requests.clear()
    x[0]
    for_one_chunk = len(web.requests)
    web.requests.clear()
    batches = [rows for rows, _ in loader]
    assert 50 <= len(web.requests) / for_one_chunk <= 55
    assert np.mean([len({row // 8 for row in rows}) for rows in batches]) > 8
    loader.load_state_dict(loader.state_dict() | {"batch": 19})
    assert [rows for rows, _ in loader] == batches[19:]


def test_chunks_and_matmul_take_them(folder, stores, device):
    for x in stores.values():
        chunks = hr.chunks(x, rows=5, start=1, dtype="float64", device=device)
        assert_equal(np.concatenate([each.numpy() for each in chunks]), ARRAY[1:].astype("f8"))
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, shape).astype(np.float32) for shape in [(90, 70), (70, 40)])
    left = hr.open_array(write_zarr(folder / "a", a, chunks=(50, 30)))
    right = hr.open_array(write_hdf5(folder / "b.h5", b))
    assert_equal(hr.matmul(left, right, device=device, memory_limit="40KiB").numpy(), a @ b)
