"""Files that go to other processes."""

import multiprocessing
import operator
import pickle
import time
from multiprocessing.reduction import ForkingPickler

import pytest
from fetching import SECRET

import headrace as hr


def content_of(file):
    content = bytearray(file.size)
    file.read(content)
    return content


@pytest.fixture
def path(folder):
    (folder / "data").write_bytes(b"data")
    return folder / "data"


def test_a_spawned_worker_opens_the_file_that_the_path_led_to(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    file = hr.File(path.name)
    monkeypatch.undo()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(operator.attrgetter("size"), [file]).get(60) == 4


def test_a_copy_keeps_its_engines_settings_and_can_be_pickled_again(path):
    file = hr.File(path, engine=hr.Engine(route="staged"))
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(file))))
    with pytest.raises(hr.UnsupportedError, match="staged was forced"):
        content_of(copy)


def test_a_file_may_grow_meanwhile_but_not_be_replaced(path):
    file = hr.File(path)
    pickled = pickle.dumps(file)
    path.write_bytes(b"data and more")
    assert content_of(pickle.loads(pickled)) == b"data and more"
    path.unlink()
    path.write_bytes(b"other")
    with pytest.raises(hr.FileChangedError):
        pickle.loads(pickled)


def test_a_new_file_that_gets_the_old_ones_inode_is_another_file(tmp_path):
    path = tmp_path / "data"  # `folder` may be on tmpfs, which reuses no inodes.
    path.write_bytes(b"data")
    with hr.File(path) as file:
        pickled = pickle.dumps(file)
    time.sleep(0.02)  # Some file systems have only birth times, which are as coarse as a tick.
    path.unlink()
    path.write_bytes(b"other")
    with pytest.raises(hr.FileChangedError):
        pickle.loads(pickled)


def test_a_file_opens_from_a_removed_working_folder_and_only_its_pickle_is_refused(
    path, monkeypatch
):
    gone = path.parent / "gone"
    gone.mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    file = hr.File(f"../{path.name}")
    monkeypatch.undo()
    assert content_of(file) == b"data"
    with pytest.raises(TypeError, match="absolute path"):
        pickle.dumps(file)


@pytest.mark.parametrize("mode", ["r+", "w", "replace"])
def test_a_file_that_is_open_for_writing_is_refused(path, mode):
    with hr.File(path, mode) as file, pytest.raises(TypeError, match="open for writing"):
        pickle.dumps(file)


def test_a_url_must_still_have_the_same_content(web):
    pickled = pickle.dumps(hr.File(web.put("data", b"data")))
    assert content_of(pickle.loads(pickled)) == b"data"
    web.put("data", b"other")
    with pytest.raises(hr.FileChangedError):
        pickle.loads(pickled)


@pytest.mark.parametrize("form", ["http://me:{secret}@{rest}", "http://{rest}?Signature={secret}"])
def test_a_urls_secrets_go_to_workers_and_into_no_other_pickle(web, form):
    rest = web.put("data", b"data").removeprefix("http://")
    file = hr.File(form.format(secret=SECRET, rest=rest))
    copy = pickle.loads(ForkingPickler.dumps(file))
    request = web.requests[-1]
    assert "Authorization" in request.headers or SECRET in request.target
    assert content_of(copy) == b"data"
    for each in (file, copy):
        with pytest.raises(TypeError, match="multiprocessing") as caught:
            pickle.dumps(each)
        assert SECRET not in f"{caught.value} {vars(each)}"
