"""Lets the core find the libraries that pip installs: NVRTC, cuBLAS and OpenBLAS."""

# pathlib alone would take a sixth of the package's import.
# ruff: noqa: PTH110, PTH117, PTH118

import os
import sys

from headrace import _core


def name_package_folders() -> None:
    folders = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    build = __file__.rsplit(os.sep, 4)[0]  # If this is a build's package, and not pip's.
    if os.path.exists(os.path.join(build, "CMakeCache.txt")):
        folders.append(os.path.join(build, "nvidia"))
    _core.set_package_folders([os.fsencode(folder) for folder in folders])
