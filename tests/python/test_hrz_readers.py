"""Chunk streams, matmul and the safetensors drop-in on compressed files."""

import numpy as np
import pytest
import safetensors
from hrz_reference import BLOCK, table_of, wrap
from places import to_numpy
from references import assert_same, reference_save

import headrace as hr
from headrace.safetensors import SafetensorError, safe_open

ROWS = np.random.default_rng(0).normal(size=(700, 251)).astype("f4")
"""Three blocks, whose ends split rows."""


@pytest.fixture
def path(folder):
    hr.save({"rows": ROWS}, folder / "rows.hrz", compress=True)
    return folder / "rows.hrz"


def damage_last_block(path):
    content = bytearray(path.read_bytes())
    content[int(table_of(content)["offset"][-1]) + 50_000] ^= 1
    path.write_bytes(content)


def joined(chunks):
    return np.concatenate([to_numpy(chunk) for chunk in chunks])


def test_chunks_are_checked_and_report_their_stored_bytes(path, device):
    with hr.record() as reports:
        assert_same(joined(hr.chunks(path, size=ROWS.nbytes, device=device)), ROWS)
    (report,) = reports
    assert report.bytes == report.verified_bytes == ROWS.nbytes
    stored = hr.inspect(path).tensors["rows"].compressed_bytes
    assert report.stored_bytes == sum(report.routes.values()) == stored < 0.9 * ROWS.nbytes


def test_chunks_overlap_and_cast_across_files_of_both_formats(path, folder, device):
    hr.save({"rows": -ROWS}, plain := folder / "rows.safetensors")
    whole = np.concatenate([ROWS, -ROWS, ROWS]).astype("f8")
    options = {"size": 300 * whole[0].nbytes, "start": 5, "overlap": 2, "dtype": "float64"}
    chunks = hr.chunks([path, plain, path], device=device, **options)
    for first, chunk in zip(range(5, len(whole) - 2, 298), chunks, strict=True):
        assert_same(to_numpy(chunk), whole[first : first + 300])


def test_damage_stops_a_stream_at_its_block(path, device):
    damage_last_block(path)
    sound = 2 * BLOCK // ROWS[0].nbytes
    assert_same(joined(hr.chunks(path, size=BLOCK, stop=sound, device=device)), ROWS[:sound])
    with pytest.raises((hr.ChecksumError, hr.FormatError), match="'rows'"):
        joined(hr.chunks(path, start=sound, stop=sound + 1, device=device))


def test_content_tells_a_stream_that_a_file_is_compressed(path):
    assert_same(joined(hr.chunks(path.rename(path.with_suffix(".dat")))), ROWS)


def test_matmul_refuses_it_by_name(path, folder):
    with pytest.raises(hr.UnsupportedError, match=r"rows\.hrz' is an \.hrz file"):
        hr.matmul(path, ROWS.T.copy())
    with pytest.raises(hr.ArgumentError, match=r"no name for a \.npy file"):
        hr.matmul(ROWS[:2], ROWS[:2].T.copy(), out=folder / "product.hrz")


@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_safe_open_decodes_what_it_would_map(path, framework):
    with safe_open(path, framework) as file:
        assert_same(to_numpy(file.get_tensor("rows")), ROWS)
        assert_same(to_numpy(file.get_tensors()["rows"]), ROWS)
        assert_same(to_numpy(file.get_slice("rows")[250:270, 3:9]), ROWS[250:270, 3:9])
    damage_last_block(path)
    with safe_open(path, framework) as file, pytest.raises(SafetensorError, match="'rows'"):
        file.get_slice("rows")[-1]


def test_safe_open_lists_the_file_that_was_compressed(folder):
    plain = reference_save({"a": np.ones(3, "u1"), "b": np.ones(2)}, folder / "a", {"k": "v"})
    (folder / "a.hrz").write_bytes(wrap(plain.read_bytes()))
    with safe_open(folder / "a.hrz", "pt") as ours, safetensors.safe_open(plain, "pt") as theirs:
        assert (ours.offset_keys(), ours.metadata()) == (theirs.offset_keys(), theirs.metadata())
        assert ours.get_tensor_meta("a").data_offsets == (16, 19)
