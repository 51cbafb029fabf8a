"""Print the table of peers. Exits 1 if rlstore crashed in a row; a missed target only shows."""

import argparse
import sys

import torch

from asv_bench import options, peers


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m asv_bench.peers", description=__doc__)
    parser.add_argument(
        "--filter", type=options.regex, default="", help='a regex, sought in "family: row name"'
    )
    parser.add_argument("--quick", action="store_true", help="5 turns a row in place of 21")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--device-rows", action="store_true", help="the rows of --device cuda, on any device"
    )
    parser.add_argument("--record", type=options.new_file, help=options.RECORD)
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    on_device = given.device_rows or given.device == "cuda"
    rows = list(peers.select(given.filter, given.device, on_device))
    if not rows:
        parser.error(f"--filter {given.filter!r} matches no row")
    text, all_ran = peers.report(rows, given.device, given.quick, given.record)
    print(text)
    return 0 if all_ran else 1


if __name__ == "__main__":
    sys.exit(main())
