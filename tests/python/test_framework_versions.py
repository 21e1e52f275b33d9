"""A framework that is too old is refused, but only where it is used."""

import pytest
from processes import run_python


@pytest.mark.parametrize(
    ("module", "version", "message"),
    [
        ("torch", "2.7.1+cu126", "PyTorch 2.7.1+cu126 is too old for Headrace. Upgrade it to 2.8"),
        ("cupy", "13.6.0", "CuPy 13.6.0 is too old for Headrace. Upgrade it to 14.0"),
        ("jax", "0.6.2", "JAX 0.6.2 is too old for Headrace. Upgrade it to 0.8"),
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
