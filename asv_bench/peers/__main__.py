"""Print the table of peers. Exits 1 if rlstore crashed in a row; a missed target only shows."""

import argparse
import re
import sys

import torch

from asv_bench import peers


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.peers", description=__doc__)
    parser.add_argument("--filter", default="", help='a regex, sought in "family: row name"')
    parser.add_argument("--quick", action="store_true", help="5 turns a row in place of 21")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--device-rows", action="store_true", help="the rows of --device cuda, on any device"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    on_device = options.device_rows or options.device == "cuda"
    try:
        rows = list(peers.select(options.filter, options.device, on_device))
    except re.error as error:
        parser.error(f"--filter {options.filter!r} is not a regex: {error}")
    if not rows:
        parser.error(f"--filter {options.filter!r} matches no row")
    text, all_ran = peers.report(rows, options.device, options.quick)
    print(text)
    return 0 if all_ran else 1


if __name__ == "__main__":
    sys.exit(main())
