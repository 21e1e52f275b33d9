"""Models and streams of more files than the process may have open."""

import numpy as np
import pytest
from processes import run_python
from references import reference_load

LIMITED = """
    import os, resource
    import numpy as np
    os.chdir(sys.argv[1])
    count, limit = int(sys.argv[2]), int(sys.argv[3])
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    def model(first):
        return {f"t{i}": np.full(64, first + i, "f4") for i in range(count)}
    def holds(tensors, first):
        return {name: tensor.tobytes() for name, tensor in tensors} == {
            name: array.tobytes() for name, array in model(first).items()
        }
"""


@pytest.mark.parametrize(("count", "limit"), [(1100, 1024), (300, 256)])
def test_more_shards_than_descriptors_are_saved_and_loaded(folder, device, count, limit):
    code = """
    hr.save(model(0), "m", max_shard_size=256)
    print(holds(hr.load("m", device=sys.argv[4]).items(), 0))
    hr.save_async(model(5000), "m", max_shard_size=256).wait()
    print(holds(hr.iter_tensors("m"), 5000))
    print(len(hr.inspect("m").files))
    """
    assert run_python(LIMITED + code, folder, count, limit, device) == ["True", "True", str(count)]
    stored = reference_load(folder / "m")
    assert [stored[f"t{i}"][0] for i in range(count)] == list(range(5000, 5000 + count))
    assert len(list((folder / "m").iterdir())) == count + 1


def test_more_arrays_than_descriptors_are_streamed(folder):
    for number in range(1100):
        np.save(folder / f"{number:04}.npy", [number])
    code = """
    chunks = hr.chunks(sorted(os.listdir()), framework="numpy")
    print([number for chunk in chunks for number in chunk] == list(range(count)))
    """
    assert run_python(LIMITED + code, folder, 1100, 1024) == ["True"]


def test_closed_shards_are_found_after_a_change_of_folder(folder):
    code = """
    hr.save(model(0), "m", max_shard_size=256)
    tensors = hr.iter_tensors("m")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    hr.save(model(5000), "m", max_shard_size=256)
    print(holds(tensors, 0))
    """
    assert run_python(LIMITED + code, folder, 60, 256) == ["True"]


@pytest.mark.parametrize(("count", "outcome"), [(20, "True"), (60, "changed")])
def test_a_later_save_gives_the_old_weights_or_an_error(folder, count, outcome):
    code = """
    hr.save(model(0), "m", max_shard_size=256)
    tensors = hr.iter_tensors("m")
    hr.save(model(5000), "m", max_shard_size=256)
    try:
        print(holds(tensors, 0))
    except hr.FileChangedError:
        print("changed")
    """
    assert run_python(LIMITED + code, folder, count, 256) == [outcome]


def test_a_load_starts_over_if_a_save_replaces_its_closed_shards(folder):
    code = """
    hr.save(model(0), "m", max_shard_size=256)
    class SavesOnce(dict):
        # A load consults its casts after it has read the headers.
        saves = [lambda: hr.save(model(5000), "m", max_shard_size=256)]
        def items(self):
            while self.saves:
                self.saves.pop()()
            return super().items()
    print(holds(hr.load("m", dtype=SavesOnce(t0="float32")).items(), 5000))
    """
    assert run_python(LIMITED + code, folder, 60, 256) == ["True"]


@pytest.mark.gpu
def test_closed_shards_can_be_pinned(folder):
    code = """
    big = {f"t{i}": np.full(5000, i, "f4") for i in range(count)}
    hr.save(big, "m", max_shard_size=20000)
    loaded = hr.load("m", device="cuda:0", route="pinned")
    print(all(loaded[name].tobytes() == array.tobytes() for name, array in big.items()))
    """
    assert run_python(LIMITED + code, folder, 300, 256) == ["True"]


def test_a_forked_child_reads_closed_shards(folder):
    code = """
    hr.save(model(0), "m", max_shard_size=256)
    hr.load("m")
    if (child := os.fork()) == 0:
        os._exit(0 if holds(hr.load("m").items(), 0) else 1)
    print(os.waitpid(child, 0)[1])
    """
    flags = ["-W", "ignore::DeprecationWarning"]  # Python 3.12 warns of a fork beside threads.
    assert run_python(LIMITED + code, folder, 300, 256, flags=flags) == ["0"]
