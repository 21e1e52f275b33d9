"""Tells of the names that a model lists, and that cannot be loaded."""

import sys
import warnings
from types import FrameType

from headrace import _core


def warn_of_omissions(model: _core.Model) -> None:
    """For a call that takes the whole model. The warning points at that call."""
    if (warning := model.warning()) is None:
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("headrace."):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)
