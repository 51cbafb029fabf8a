"""Argument types that the commands share."""

import argparse
import re
from pathlib import Path

RECORD = "also write the figures to this JSON file, for `asv_bench.dashboard --add`"


def regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regex: {error}") from None
    return text


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, got {text!r}")
    return int(text)


def new_file(text: str) -> Path:
    """A file to write later. It is emptied now, so that an earlier run's can't pass for ours."""
    path = Path(text)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path
