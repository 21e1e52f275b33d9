"""No written data is lost in silence when a file or a transfer is closed or dropped."""

import contextlib
import errno
import mmap

import pytest
from processes import wait_until

import headrace as hr

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def unreadable():
    """A write from this memory starts well, and then fails."""
    return mmap.mmap(-1, mmap.PAGESIZE, prot=0)


on_each_write = pytest.mark.parametrize(
    "start",
    [
        lambda file, memory: file.write_async(memory),
        lambda file, memory: file.scatter_async(memory, [0], 8),
        lambda file, memory: hr.write_extents([hr.Extent(file, 0, 8, memory)]),
    ],
)


@on_each_write
@pytest.mark.parametrize("mode", ["w", "replace"])
def test_closing_raises_the_error_of_a_dropped_write(folder, unreadable, start, mode):
    with pytest.raises(hr.StorageError) as caught, hr.File(folder / "a", mode) as file:
        start(file, unreadable)
    assert (caught.value.errno, file.closed) == (errno.EFAULT, True)
    assert (folder / "a").exists() == (mode == "w")


@on_each_write
@pytest.mark.parametrize("mode", ["w", "replace"])
def test_closing_raises_the_error_of_a_kept_write_that_has_ended(folder, unreadable, start, mode):
    file = hr.File(folder / "a", mode)
    transfer = start(file, unreadable)
    wait_until(transfer.done)
    with pytest.raises(hr.StorageError) as caught, file:
        pass
    assert (caught.value.errno, file.closed) == (errno.EFAULT, True)
    transfer = None  # The error has been heard, so this gives no warning.


def test_a_dropped_file_leaves_the_error_of_a_kept_write_to_its_wait(folder, unreadable):
    file = hr.File(folder / "a", "w")
    transfer = file.write_async(unreadable)
    wait_until(transfer.done)
    del file
    with pytest.raises(hr.StorageError):
        transfer.wait()


def test_a_recording_does_not_swallow_that_error(folder, unreadable):
    file = hr.File(folder / "a", "w")
    with hr.record():
        file.write_async(unreadable)
    with pytest.raises(hr.StorageError):
        file.close()


def test_an_error_is_raised_only_once(folder, unreadable):
    with hr.File(folder / "a", "w") as file:
        kept = file.write_async(unreadable)
        with pytest.raises(hr.StorageError):
            kept.wait()
        with pytest.raises(hr.StorageError):
            file.write_async(unreadable).wait()
        with pytest.raises(hr.StorageError):
            file.write(unreadable)


def test_an_error_that_no_close_can_raise_is_a_warning(folder, unreadable):
    transfer = hr.File(folder / "a", "w").write_async(unreadable)
    with pytest.warns(RuntimeWarning, match="nobody waited"):
        del transfer
    file = hr.File(folder / "a", "w")
    file.write_async(unreadable)
    with pytest.warns(RuntimeWarning, match="nobody waited"):
        del file


@pytest.mark.parametrize(("end", "left"), [(hr.File.commit, [b"new"]), (hr.File.discard, [])])
def test_closing_a_replacement_asks_for_a_commit_or_a_discard(folder, end, left):
    file = hr.File(folder / "a", "replace")
    file.write(b"new")
    with pytest.raises(hr.ArgumentError, match=r"commit\(\).*discard\(\)"):
        file.close()
    end(file)
    file.close()
    assert [path.read_bytes() for path in folder.iterdir()] == left


def test_closing_a_replacement_does_not_hide_an_exception_on_its_way(folder):
    with pytest.raises(KeyError), contextlib.closing(hr.File(folder / "a", "replace")) as file:
        raise KeyError
    assert (file.closed, list(folder.iterdir())) == (True, [])


def test_a_replacement_that_a_handler_opens_still_needs_its_commit(folder):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        file = hr.File(folder / "a", "replace")
        with pytest.raises(hr.ArgumentError, match="commit"):
            file.close()
    file.discard()


@on_each_write
def test_a_replacement_that_a_handler_writes_still_needs_its_commit(folder, start):
    file = hr.File(folder / "a", "replace")
    try:
        (folder / "a").stat()
    except FileNotFoundError:
        start(file, b"8 bytes.").wait()
        with pytest.raises(hr.ArgumentError, match="commit"):
            file.close()
    file.commit()
    assert (folder / "a").read_bytes() == b"8 bytes."


def test_a_dropped_replacement_or_writer_warns(folder):
    with pytest.warns(ResourceWarning, match="File.*commit"):
        hr.File(folder / "a", "replace").write(b"new")
    with pytest.warns(ResourceWarning, match="Writer.*commit"):
        hr.Writer(folder / "a.npy").append(b"new")
    assert not list(folder.iterdir())
