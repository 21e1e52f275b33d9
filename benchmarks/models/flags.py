"""The flags that these benchmarks share."""

import argparse
from pathlib import Path


def shared_flags(description: str | None, room: str, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", type=folder, default=Path(), help=f"on the disk; needs {room}")
    parser.add_argument("--device", default="cuda:0", help="cuda:N, or cpu")
    parser.add_argument("--scale", type=scale, default=1, help="shrinks the data, such as 0.01")
    parser.add_argument("--seconds", type=float, default=seconds, help="the limit after imports")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    return parser


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def scale(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("it must be above 0 and at most 1")
    return float(text)
