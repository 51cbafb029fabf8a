"""A comparison as the dashboard keeps it."""

import math
from dataclasses import replace

from asv_bench import machine, trees
from asv_bench.compare.rounds import BASE, HEAD, Comparison, Result
from asv_bench.runs import Reading, Run


def as_run(comparison: Comparison) -> Run:
    base, head = (trees.fingerprint(tree.path) for tree in (comparison.base, comparison.head))
    readings = [
        as_reading(result, base)
        for result in comparison.results
        if result.case.benchmark and result.status != "unrun"
        if result.case.device == "cpu" or comparison.gpu
    ]
    return Run(head, machine.current(comparison.gpu), comparison.entries, readings)


def as_reading(result: Result, base: str | None, once_ran: bool = False) -> Reading:
    """`once_ran` says that the case is known to run on some earlier commit, if not on `base`."""
    case, value, before = result.case, result.median(HEAD), result.median(BASE)
    reading = Reading(case.benchmark, case.values, case.version, "unpaired", value, base, before)
    if fault := result.faults.get(HEAD):
        # To lose a name that an earlier commit had is to break what used it.
        lost = fault.kind == "missing" and (once_ran or before is not None)
        broken = lost or fault.kind == "crashed"
        return replace(reading, status="crashed" if broken else "absent", detail=fault.detail)
    reading = replace(reading, samples=result.samples[HEAD])
    if estimate := result.estimate:
        noise = estimate.noise if estimate.rounds > 1 else None
        change = math.expm1(estimate.shift)
        if case.timed:  # on a busy machine the two medians can contradict the paired change
            before = value / (1 + change)
        return replace(reading, status=result.status, before=before, change=change, noise=noise)
    return reading
