import contextlib
import json
import os
import pty
import resource
import shutil
import signal
import struct
import subprocess
import zipfile

import numpy as np
import pytest
from conftest import BUILD, ROOT


@pytest.fixture
def stand_in(fake):
    return fake.having(LD_LIBRARY_PATH=f"{BUILD}/fake/cuda:{BUILD}/fake/cufile")


def names(verdict, status):
    found = [check["name"] for check in verdict["checks"] if check["status"] == status]
    assert len(found) == verdict[status]
    return found


def holds_bytes(folder):
    with contextlib.suppress(FileNotFoundError):
        return any(path.stat().st_size > 0 for path in folder.iterdir())
    return False


def failing(machine, *arguments):
    result = machine.headrace(*arguments, "--json")
    assert result.returncode == 1
    return json.loads(result.stdout)


def test_every_route_of_a_folder_is_proved_or_skipped_with_a_reason(machine, target, data):
    before = data.read_bytes()
    verdict = machine.json("verify", data.parent, "--size", "64k")
    passed = {name.split(",")[0] for name in names(verdict, "passed")}
    assert passed >= {"host read", "host write"}
    on_gpu = {"staged read", "staged write", "packed read", "packed write", "pinned read"}
    assert passed & on_gpu == (set() if target == "host" else on_gpu)
    for check in verdict["checks"]:
        assert check["detail"]
        assert (check["name"].split()[0] in check.get("routes", {})) == (
            check["status"] == "passed"
        )
    assert (list(data.parent.iterdir()), data.read_bytes()) == ([data], before)


def test_cufile_is_proved_where_it_loads(stand_in, tmp_path):
    verdict = stand_in.json("verify", tmp_path, "--route", "cufile-compat", "--size", "64k")
    assert names(verdict, "passed") == ["cufile-compat read, direct", "cufile-compat write, direct"]


@pytest.mark.parametrize(
    ("fault", "offset", "words"), [("flip", 20_000, "was changed"), ("lose", 8192, "never arrived")]
)
def test_the_first_wrong_byte_is_located(stand_in, tmp_path, fault, offset, words):
    faulty = stand_in.having(HEADRACE_FAKE_CUFILE=fault)
    verdict = failing(faulty, "verify", tmp_path, "--size", "64k", "--cache", "bypass")
    assert names(verdict, "failed") == ["cufile-compat read, direct", "cufile-compat write, direct"]
    for check in verdict["checks"][-2:]:
        byte = check["wrong_byte"]
        assert byte["file_offset"] == offset
        assert byte["expected"] ^ byte["found"] == (0x10 if fault == "flip" else 0xFF)
        assert (byte["count"] == 1) == (fault == "flip")
        assert f"file offset {offset} " in check["detail"]
        assert words in check["detail"]
    assert list(tmp_path.iterdir()) == []


def test_gds_is_proved_and_a_wrong_byte_in_it_is_found(fake_gds, tmp_path):
    arguments = ["verify", tmp_path, "--route", "gds", "--size", "64k"]
    both = ["gds read, direct", "gds write, direct"]
    verdict = fake_gds.json(*arguments)
    assert names(verdict, "passed") == both
    assert all(check["routes"]["gds"] > 0 for check in verdict["checks"])
    verdict = failing(fake_gds.having(HEADRACE_FAKE_CUFILE="wrap"), *arguments)
    assert names(verdict, "failed") == both
    for check in verdict["checks"]:
        offset = check["wrong_byte"]["file_offset"]
        assert 2**32 <= offset < 2**32 + 2**20
        assert f"file offset {offset} " in check["detail"]
    assert list(tmp_path.iterdir()) == []


def test_gds_that_falls_back_in_silence_does_not_pass(fake_gds, tmp_path):
    compat = fake_gds.having(HEADRACE_FAKE_CUFILE="compat")
    error = failing(compat, "verify", tmp_path, "--route", "gds", "--size", "4k")["error"]
    assert "compat mode" in error["message"]


def test_a_crash_in_cufile_leaves_no_file(stand_in, tmp_path):
    result = stand_in.having(HEADRACE_FAKE_CUFILE="abort").headrace(
        "verify", tmp_path, "--route", "cufile-compat", "--size", "64k",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
    )  # fmt: skip
    assert (result.returncode, list(tmp_path.iterdir())) == (-signal.SIGABRT, [])


@pytest.mark.parametrize("command", [["verify", "--size", "4k"], ["selftest"]])
def test_a_limit_on_file_sizes_is_named(no_gpu, tmp_path, command):
    def within(size):
        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        return no_gpu.headrace(*command, tmp_path, preexec_fn=limit)

    small, ample = within(100_000), within(2**30)
    assert (small.returncode, "ulimit -f" in small.stderr) == (1, True)
    assert (ample.returncode, "4 GiB were not tried" in ample.stdout) == (0, True)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_memory_is_not_passed_off_as_a_drive(no_gpu):
    (note,) = (n for n in no_gpu.json("verify", "/dev/shm", "--size", "4k")["notes"] if "cold" in n)
    assert "in memory" in note


def test_a_route_that_was_asked_for_and_cannot_run_is_a_failure(no_gpu, tmp_path):
    assert (
        "needs a GPU" in failing(no_gpu, "verify", tmp_path, "--route", "gds")["error"]["message"]
    )


def test_what_cannot_be_verified_is_named(no_gpu, data, tmp_path):
    def message(*arguments):
        return failing(no_gpu, "verify", *arguments)["error"]["message"]

    assert "No such file" in message(tmp_path / "gone")
    assert "scratch file in '/proc'" in message("/proc", "--size", "4k")
    assert "data.bin" in message(data)
    np.save(tmp_path / "plain.npy", np.arange(3))
    assert "no stored checksums" in message(tmp_path / "plain.npy")
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    assert "no model.safetensors.index.json" in message(tmp_path)
    assert no_gpu.json("verify", tmp_path, "--raw", "--size", "4k")["kind"] == "directory"
    assert no_gpu.headrace("verify", tmp_path, "--raw", "--size", "1T").returncode == 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_damaged_tensors_of_a_model_are_named(machine, tmp_path, save):
    path, odd = tmp_path / "model.npz", "odd\x1b[2J"
    save(path, **{name: np.arange(50_000) ** 2 for name in ("first", odd, "last")})
    assert names(machine.json("verify", path), "passed") == ["first", odd, "last"]

    with zipfile.ZipFile(path) as archive, path.open("r+b") as file:
        member = archive.getinfo(odd + ".npy")
        file.seek(member.header_offset + member.compress_size - 1000)
        file.write(struct.pack("Q", 0x5555_5555_5555_5555))
    assert names(failing(machine, "verify", path), "failed") == [odd]
    lines = machine.headrace("verify", path).stdout.splitlines()
    assert lines[1].split()[:2] == ["FAILED", r"odd\x1b[2J"]
    assert lines[-1] == "2 passed, 1 failed, 0 skipped"


def test_every_model_below_a_folder_is_checked(no_gpu, tmp_path):
    stored, root = ROOT / "tests/stored/0.1", tmp_path / "models"
    for place in (root / "unet", root / "deep/bare", root / "cut", tmp_path / "linked"):
        shutil.copytree(stored / "shards", place)
    (root / "deep/bare/model.safetensors.index.json").unlink()
    (root / "deep/loop").symlink_to(root)
    (root / "vae").symlink_to(tmp_path / "linked")
    shutil.copy(stored / "types.safetensors", root / "unet/model.fp16.safetensors")
    np.savez(root / "arrays.npz", a=np.arange(3))
    (root / "plain.safetensors").write_bytes(struct.pack("Q", 2) + b"{}")
    verdict = no_gpu.json("verify", root)
    index = "model.safetensors.index.json"
    assert (verdict["kind"], names(verdict, "skipped")) == ("models", ["plain.safetensors"])
    assert names(verdict, "passed") == [
        "arrays.npz",
        f"cut/{index}",
        "deep/bare",
        "unet/model.fp16.safetensors",
        f"unet/{index}",
        f"vae/{index}",
    ]

    (root / "cut/model-00002-of-00002.safetensors").unlink()
    for path in root / "unet/model.fp16.safetensors", *root.glob("deep/bare/*-00002-of-*"):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    verdict = failing(no_gpu, "verify", root)
    assert names(verdict, "failed") == [f"cut/{index}", "deep/bare", "unet/model.fp16.safetensors"]
    assert no_gpu.json("verify", root, "--raw", "--size", "4k")["kind"] == "directory"


def copy_shards(folder, stem):
    """Gives the paths of both. They get no index."""
    folder.mkdir(exist_ok=True)
    shards = sorted((ROOT / "tests/stored/0.1/shards").glob("*.safetensors"))
    return [shutil.copy(shard, folder / shard.name.replace("model", stem)) for shard in shards]


def test_every_set_of_shards_with_no_index_is_checked(no_gpu, tmp_path):
    copy_shards(tmp_path, "model")
    _, last = copy_shards(tmp_path, "model.fp16")
    assert no_gpu.json("verify", tmp_path)["failed"] == 0
    content = last.read_bytes()
    last.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert names(failing(no_gpu, "verify", tmp_path), "failed") == [last.name]


def test_a_missing_shard_fails_unless_a_save_left_the_others(no_gpu, tmp_path):
    first, last = copy_shards(tmp_path / "run", "model")
    last.unlink()
    assert names(failing(no_gpu, "verify", tmp_path), "failed") == [f"run/{first.name}"]
    other = shutil.copy(first, first.with_name("optimizer.safetensors"))
    assert names(failing(no_gpu, "verify", first.parent), "failed") == [first.name]
    other.rename(first.with_name("model.safetensors"))
    assert no_gpu.json("verify", first.parent)["failed"] == 0


def test_a_folder_may_be_named_by_a_file_url(no_gpu, tmp_path):
    copy_shards(model := tmp_path / "my model", "model")
    assert no_gpu.json("load", model.as_uri())["tensors"] == no_gpu.json("load", model)["tensors"]
    assert names(no_gpu.json("verify", tmp_path.as_uri()), "passed") == ["my model"]


def test_models_with_no_checksums_do_not_pass(no_gpu, tmp_path):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/model.safetensors").write_bytes(struct.pack("Q", 2) + b"{}")
    assert "no model in it has" in failing(no_gpu, "verify", tmp_path)["error"]["message"]


def test_an_index_entry_with_no_tensor_fails(no_gpu, tmp_path):
    shutil.copytree(ROOT / "tests/stored/0.1/shards", tmp_path, dirs_exist_ok=True)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["lost"] = "model-00001-of-00002.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert names(failing(no_gpu, "verify", tmp_path), "failed") == ["lost"]


def test_selftest_counts_its_passes_and_leaves_nothing(machine, target, tmp_path):
    verdict = machine.having(TMPDIR=str(tmp_path)).json("selftest")
    assert (verdict["target"], verdict["failed"]) == (target, 0)
    assert {"checksums", "casts", "save and load"} <= set(names(verdict, "passed"))
    assert "stream, then read" in names(verdict, "skipped" if target == "host" else "passed")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.unsanitized
def test_selftest_fails_where_bytes_go_wrong(stand_in, tmp_path):
    verdict = failing(stand_in.having(HEADRACE_FAKE_CUFILE="flip"), "selftest", tmp_path)
    assert verdict["failed"] == 2


def test_selftest_takes_no_empty_path_for_the_working_folder(no_gpu):
    assert no_gpu.headrace("selftest", "").returncode == 2


def test_selftest_of_a_gpu_that_is_not_there_fails(no_gpu):
    assert failing(no_gpu, "selftest", "--device", "cuda")["error"]["code"] == "no_device"


@pytest.mark.unsanitized
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    "arguments", [["verify", "--route", "cufile-compat"], ["selftest", "--device", "host"]]
)
def test_a_signal_removes_scratch_files_that_have_names(stand_in, tmp_path, arguments, number):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [BUILD / "bin/headrace", *arguments, tmp_path],
        env=stand_in.environment,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        os.read(screen, 1)  # The first check is announced.
        while not holds_bytes(tmp_path):
            assert process.poll() is None
        process.send_signal(number)
    os.close(screen)
    assert (process.returncode, list(tmp_path.iterdir())) == (-number, [])
