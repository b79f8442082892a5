"""Runs a range of seeds, and exits non-zero if any violates an invariant."""

import argparse
import gc
import sys
import time
from collections import Counter

from tests.simulation.run import simulate_seed
from tests.simulation.trace_printer import build_trace_printer

MAX_PRINTED_VIOLATIONS = 3  # for each seed of a range


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument(
        "--count", type=int, default=10_000, help="the number of seeds (default: 10,000)"
    )
    parser.add_argument("--seed", type=int, help="run only this seed, and print its digest")
    parser.add_argument(
        "--trace",
        nargs="?",
        const="",
        metavar="PATTERN",
        help="print faults, and the messages and events that match the regular expression",
    )
    options = parser.parse_args()
    is_single_seed = options.seed is not None
    seed_range = range(options.first, options.first + options.count)
    seeds = [options.seed] if is_single_seed else seed_range
    on_trace = None if options.trace is None else build_trace_printer(options.trace)
    max_printed_count = None if is_single_seed else MAX_PRINTED_VIOLATIONS
    totals, failed_seeds = Counter(), []
    gc.freeze()
    for finished_count, seed in enumerate(seeds, 1):
        result = simulate_seed(seed, on_trace)
        totals += result.counts
        if result.violations:
            failed_seeds.append(seed)
        for invariant, detail in result.violations[:max_printed_count]:
            print(f"seed {seed} violates {invariant}: {detail}", flush=True)
        if is_single_seed:
            print(f"digest {result.digest}")
        elif finished_count % 1_000 == 0:
            print(f"{finished_count:,} seeds, {len(failed_seeds)} failed", file=sys.stderr)
    summary = ", ".join(f"{count:,} {name}" for name, count in sorted(totals.items()))
    print(f"{len(seeds) - len(failed_seeds):,} of {len(seeds):,} seeds passed: {summary}")
    print(f"{time.process_time():.1f} s of CPU")
    if failed_seeds:
        sys.exit(f"failed: {failed_seeds[:50]}; replay one with --seed N --trace")


main()
