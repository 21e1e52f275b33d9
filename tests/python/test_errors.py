"""Errors as Python users catch them."""

import errno
import os
import pickle

import pytest

import headrace as hr

BASES = {
    hr.ArgumentError: ValueError,
    hr.ArgumentTypeError: TypeError,
    hr.CancelledError: Exception,
    hr.ChecksumError: ValueError,
    hr.DeviceError: RuntimeError,
    hr.FileChangedError: OSError,
    hr.FormatError: ValueError,
    hr.NoDeviceError: RuntimeError,
    hr.NoSpaceError: OSError,
    hr.NoTensorError: KeyError,
    hr.NotFoundError: FileNotFoundError,
    hr.OutOfMemoryError: MemoryError,
    hr.OutOfRangeError: IndexError,
    hr.PermissionDeniedError: PermissionError,
    hr.StorageError: OSError,
    hr.UnsupportedError: ValueError,
}


@pytest.mark.parametrize("kind", BASES)
def test_each_error_is_also_a_built_in_and_survives_pickling(kind):
    error = pickle.loads(pickle.dumps(kind("it's plain")))
    assert type(error) is kind
    assert isinstance(error, hr.Error)
    assert isinstance(error, BASES[kind])
    assert str(error) == "it's plain"


@pytest.mark.parametrize(
    ("name", "built_in", "number"),
    [
        ("absent", FileNotFoundError, errno.ENOENT),
        (".", IsADirectoryError, errno.EISDIR),
        ("file/below", NotADirectoryError, errno.ENOTDIR),
    ],
)
def test_a_failed_open_is_caught_as_pythons_own_even_after_pickling(
    tmp_path, name, built_in, number
):
    (tmp_path / "file").touch()
    with pytest.raises(built_in, match=tmp_path.name) as caught:
        hr.File(tmp_path / name)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, hr.StorageError)
        assert (error.errno, error.strerror) == (number, os.strerror(number))
        assert (error.path, str(error)) == (str(tmp_path / name), str(caught.value))


def test_an_unreadable_file_is_a_permission_error(tmp_path):
    (tmp_path / "private").touch(mode=0)
    if os.access(tmp_path / "private", os.R_OK):
        pytest.skip("this user may read any file")
    with pytest.raises(PermissionError, match="private"):
        hr.File(tmp_path / "private")


def test_a_range_past_the_end_gives_its_path_and_offset(tmp_path):
    with hr.File(tmp_path / "empty", "w") as file, pytest.raises(hr.OutOfRangeError) as caught:
        file.gather(bytearray(1), [77], 1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.offset) == (str(tmp_path / "empty"), 77)


def test_too_much_memory_is_a_memory_error(device):
    with pytest.raises(hr.OutOfMemoryError):
        hr.empty(2**59, "uint8", device=device)
