"""A framework that is too old is refused, but only where it is used."""

import pytest
from processes import run_python


@pytest.mark.parametrize(
    ("module", "version", "message"),
    [
        ("torch", "2.7.1+cu126", "PyTorch 2.7.1+cu126 is too old for Headrace. Upgrade it to 2.8"),
        ("cupy", "13.6.0", "CuPy 13.6.0 is too old for Headrace. Upgrade it to 14.0"),
        ("jax", "0.5.3", "JAX 0.5.3 is too old for Headrace. Upgrade it to 0.6.2"),
    ],
)
def test_an_old_framework_is_refused_and_does_not_disturb_others(module, version, message):
    code = f"""
        import sys, types
        old = type("Old", (), {{}})
        names = ("Tensor", "UntypedStorage", "TypedStorage", "ndarray", "Array")
        mock = types.SimpleNamespace(__version__={version!r}, **dict.fromkeys(names, old))
        sys.modules[{module!r}] = mock
        print(hr.to_device(b"abc", "cpu").tobytes().decode())
        for use in (
            lambda: hr.to_device(old(), "cpu"),
            lambda: hr.chunks(sys.executable, framework={module!r}, raw=True),
        ):
            try:
                use()
            except hr.UnsupportedError as error:
                print(error)
    """
    assert run_python(code) == ["abc", f"{message} or later.", f"{message} or later."]


def test_the_names_of_jax_0_6_serve_since_python_3_10_has_no_later_one(folder):
    pytest.importorskip("jax")
    code = """
        import types, jax, jax.experimental, numpy
        from jax.experimental.layout import Format, Layout
        values = numpy.arange(6, dtype="float32").reshape(2, 3)
        transposed = jax.device_put(values, Format(Layout((1, 0)), jax.numpy.zeros(1).sharding))
        wide = numpy.array([2**40 + 1])

        jax.__version__ = "0.6.2"
        jax.experimental.enable_x64 = jax.enable_x64
        del jax.enable_x64
        kind = type(transposed)
        new = kind.format.fget
        kind.format = property(lambda it: types.SimpleNamespace(device_local_layout=new(it).layout))

        print(hr.to_device(transposed, "cpu").tobytes() == values.tobytes())
        numpy.save(PATH, wide)
        print(numpy.asarray(next(hr.chunks(PATH, framework="jax"))).tolist())
    """.replace("PATH", repr(str(folder / "wide.npy")))
    assert run_python(code) == ["True", str([2**40 + 1])]
