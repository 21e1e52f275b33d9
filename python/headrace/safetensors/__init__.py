"""A drop-in for the safetensors package: put `headrace.` before its name in an import."""

from headrace.safetensors._errors import SafetensorError
from headrace.safetensors._open import safe_open

__all__ = ["SafetensorError", "safe_open"]
