"""Measure perdure beside its peers and the floors. A missed target is reported; only a wrong result is an error."""

import argparse
import sys
import time

from benchmarks import report
from benchmarks.groups import GROUPS
from benchmarks.harness import Bench, BenchmarkError

STORES = {"sqlite": "SQLite", "postgres": "PostgreSQL"}


def parse(arguments):
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="groups:\n" + "\n".join(f"  {name:11}{group.__doc__}" for name, group in GROUPS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="small sizes and one round, to check the benchmark itself")
    parser.add_argument("--markdown", action="store_true", help="print one Markdown table")
    parser.add_argument("--rounds", type=int, help="how many to take the median of (default: 3)")
    parser.add_argument("--store", choices=STORES, help="only this one")
    parser.add_argument("--no-peers", action="store_true", help="only perdure and the floors")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}; choose from {', '.join(GROUPS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main(arguments=None):
    options, rows, status = parse(arguments), [], 0
    stores = [STORES[options.store]] if options.store else list(STORES.values())
    rounds = options.rounds or (1 if options.quick else 3)
    with Bench(stores, rounds, options.quick, not options.no_peers) as bench:
        for name in options.groups or GROUPS:
            start, found = time.monotonic(), []
            try:
                found.extend(GROUPS[name](bench))
            except BenchmarkError as error:
                print(f"Error: {error}", file=sys.stderr)
                status = 1
            rows += found
            progress = sys.stderr if options.markdown else sys.stdout
            print(f"{name}, in {time.monotonic() - start:.0f} s\n{report.text(found)}\n", file=progress, flush=True)
        if options.markdown:
            print(report.markdown(rows), end="\n\n")
        print(report.setting(bench))
    return status


if __name__ == "__main__":
    sys.exit(main())
