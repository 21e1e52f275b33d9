"""`hr.patch()` itself: when it holds, and what it does with a library that it does not expect."""

import importlib
import importlib.machinery
import inspect
import pickle
import sys
import threading
from types import ModuleType

import pytest
from processes import run_python

import headrace as hr
from headrace import _patch
from headrace._patch import tally
from headrace._patch.patcher import require

LIBRARY = '''
def load(path, *, mode="r"):
    """Loads."""
    return "theirs"

class Base:
    @classmethod
    def build(cls):
        return cls.__name__

class Model(Base):
    pass
'''


def mark(original, *args, **kwargs):
    return f"patched {original(*args, **kwargs)}"


def patch_library(patcher, library):
    patcher.wrap(library.Model, "build", mark)
    require(library, "load", ["mode"])
    patcher.wrap(library, "load", mark)


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The file of a library that is not yet imported, and for which there is a patch."""
    ours = ModuleType("headrace._patch.for_library")
    ours.patch = patch_library
    monkeypatch.setitem(sys.modules, ours.__name__, ours)
    monkeypatch.setattr(_patch, "PATCHES", [("library", "for_library")])
    (tmp_path / "library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    tally.take()
    yield tmp_path / "library.py"
    sys.modules.pop("library", None)


def test_a_block_patches_an_imported_library_and_restores_it(source):
    library = importlib.import_module("library")
    original, finders = library.load, list(sys.meta_path)
    with hr.patch():
        assert (library.load("a"), library.Model.build()) == ("patched theirs", "patched Model")
        assert library.Base.build() == "Base"
    assert (library.load, sys.meta_path) == (original, finders)
    assert "build" not in vars(library.Model)


def test_a_library_that_is_imported_later_is_patched_and_keeps_its_loader(source):
    with hr.patch():
        assert "library" not in sys.modules
        library = importlib.import_module("library")
        assert library.load("a") == "patched theirs"
        assert type(library.__loader__) is importlib.machinery.SourceFileLoader
        assert library.__spec__.loader is library.__loader__
    assert library.load("a") == "theirs"


def test_a_patch_holds_for_all_threads_until_the_last_one_is_undone(source):
    library, seen = importlib.import_module("library"), []
    first, second = hr.patch(), hr.patch()
    first.undo()
    first.undo()
    thread = threading.Thread(target=lambda: seen.append(library.load("a")))
    thread.start()
    thread.join()
    second.undo()
    assert (seen, library.load("a")) == (["patched theirs"], "theirs")


def test_an_exception_ends_the_block_and_the_patch(source):
    library = importlib.import_module("library")
    with pytest.raises(TypeError, match=r"load\(\) missing"), hr.patch():
        library.load()
    assert library.load("a") == "theirs"


def test_a_patched_function_looks_like_the_original_and_becomes_it_afterwards(source):
    with hr.patch():
        load = importlib.import_module("library").load
        assert (str(inspect.signature(load)), load.__doc__) == ("(path, *, mode='r')", "Loads.")
        assert pickle.loads(pickle.dumps(load)) is load
    assert load("a") == "theirs"


def test_someone_elses_later_patch_stays(source):
    library = importlib.import_module("library")
    with hr.patch():
        inner = library.load
        library.load = lambda path: f"wrapped {inner(path)}"
    assert library.load("a") == "wrapped theirs"


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("def load", "def read", "this version has no library.load"),
        ("mode=", "style=", "this version's library.load takes no mode"),
    ],
)
def test_a_library_that_has_changed_is_left_wholly_alone(source, old, new, reason):
    source.write_text(LIBRARY.replace(old, new))
    with hr.patch():
        assert importlib.import_module("library").Model.build() == "Model"
    assert tally.take() == ({}, [("library", reason)])


def test_a_librarys_own_import_error_passes_through(source):
    source.write_text("raise ImportError('it lacks a part')")
    with hr.patch(), pytest.raises(ImportError, match="it lacks a part"):
        importlib.import_module("library")


def test_importing_headrace_patches_nothing_and_patching_imports_no_library():
    code = """
        import safetensors
        original = safetensors.safe_open
        print(type(original) is type)
        hr.patch()
        print(safetensors.safe_open is not original, "torch" in sys.modules)
    """
    assert run_python(code) == ["True", "True False"]
