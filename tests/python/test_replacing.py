"""What all calls that replace a file have in common: permissions, leftovers and URLs."""

import os
import stat
import struct
from pathlib import Path

import numpy as np
import pytest
from processes import run_python

import headrace as hr
from headrace.safetensors import numpy as drop_in

ARRAY = np.ones((2, 2), "f4")
OLD = b"\x93NUMPY and the rest"  # A product replaces only a file that starts as .npy does.
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
OWNER, USER, OWN_GROUP, GROUP, MASK, OTHERS = 1, 2, 4, 8, 16, 32


def acl(*entries):
    """In the kernel's form, from tags, rights and, for named users and groups, their numbers."""
    packed = (struct.pack("<HHi", *(*entry, -1)[:3]) for entry in entries)
    return struct.pack("<I", 2) + b"".join(packed)


ONE_READER = acl((OWNER, 6), (USER, 4, 61001), (OWN_GROUP, 0), (MASK, 4), (OTHERS, 0))


def by_file(path):
    with hr.File(path, "replace") as file:
        file.write(b"new")


def by_writer(path):
    with hr.Writer(path) as writer:
        writer.append(ARRAY)


CALLS = {
    "File": by_file,
    "Writer": by_writer,
    "matmul": lambda path: hr.matmul(ARRAY, ARRAY, out=path, device="cpu"),
    "save": lambda path: hr.save(ARRAY, path),
    "save_file": lambda path: drop_in.save_file({"w": ARRAY}, path),
}


@pytest.fixture(params=CALLS)
def replace(request):
    return CALLS[request.param]


@pytest.fixture
def path(folder):
    (folder / "old.npy").write_bytes(OLD)
    return folder / "old.npy"


def test_the_acl_is_kept(path, replace):
    os.setxattr(path, ACL, ONE_READER)
    replace(path)
    assert path.read_bytes() != OLD
    assert os.getxattr(path, ACL) == ONE_READER


def test_the_folders_default_acl_goes_only_to_new_files(folder, path, replace):
    path.chmod(0o640)
    os.setxattr(folder, DEFAULT_ACL, ONE_READER)
    replace(path)
    assert (stat.S_IMODE(path.stat().st_mode), ACL in os.listxattr(path)) == (0o640, False)
    replace(folder / "new.npy")
    assert os.getxattr(folder / "new.npy", ACL) == ONE_READER


def test_shards_with_new_names_get_the_previous_models_acl(folder):
    hr.save({"a": ARRAY}, folder)
    os.setxattr(folder / "model.safetensors", ACL, ONE_READER)
    hr.save({"a": ARRAY, "b": -ARRAY}, folder, max_shard_size=1)
    assert [os.getxattr(each, ACL) for each in folder.iterdir()] == 3 * [ONE_READER]


def test_the_groups_rights_go_to_that_group_or_to_none(folder):
    if os.getuid() != 0:
        pytest.skip("only root can become another user")
    folder.chmod(0o777)
    cases = {"member": (61002, 0o640), "stranger": (61003, 0o640), "barred": (61003, 0o604)}
    for name, (group, mode) in (cases | {"listed": (61003, 0o640)}).items():
        (folder / name).touch()
        os.chown(folder / name, 0, group)
        (folder / name).chmod(mode)
    entries = [(OWNER, 6), (USER, 4, 61005), (OWN_GROUP, 4), (MASK, 4), (OTHERS, 0)]
    os.setxattr(folder / "listed", ACL, acl(*entries))
    code = """
        import os
        os.chdir(sys.argv[1])
        os.setgroups([61002]), os.setgid(61001), os.setuid(61001)
        for name in os.listdir():
            with hr.File(name, "replace"):
                pass
    """
    run_python(code, folder)
    found = {name: (folder / name).stat() for name in cases}
    assert {name: (it.st_gid, stat.S_IMODE(it.st_mode)) for name, it in found.items()} == {
        "member": (61002, 0o640),
        "stranger": (61001, 0o600),
        "barred": (61001, 0o600),
    }
    entries[2] = (OWN_GROUP, 0)
    assert os.getxattr(folder / "listed", ACL) == acl(*entries)


def test_what_a_killed_save_left_is_removed(folder, path, replace):
    (folder / ".headrace-0123456789abcdef.tmp").write_bytes(b"half a model")
    replace(path)
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize("url", ["gs://bucket/a.npy", Path("gs://bucket/a.npy")])
def test_an_unknown_scheme_is_not_taken_for_a_folder(folder, monkeypatch, url):
    monkeypatch.chdir(folder)
    (folder / "gs:/bucket").mkdir(parents=True)
    for write in (by_file, by_writer, CALLS["matmul"], lambda url: hr.File(url, "w")):
        with pytest.raises(hr.UnsupportedError, match="URL"):
            write(url)
    assert not list((folder / "gs:/bucket").iterdir())
    by_file("./gs:/bucket/a.npy")


@pytest.mark.parametrize("write", [by_file, by_writer, CALLS["matmul"]])
def test_a_file_url_is_a_path(folder, write):
    path = folder / "100% a.npy"
    write(path.as_uri())
    assert hr.File(path.as_uri()).size == path.stat().st_size > 0
    with pytest.raises(hr.UnsupportedError, match="host"):
        write(f"file://elsewhere{path}")
