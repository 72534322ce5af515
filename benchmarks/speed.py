"""Measures orch beside its peers on the test cluster. Prints Markdown; exits 1 if a "must" is missed.

python -m benchmarks.speed [ROW...] [--repeat N] [--quick] [--json FILE]
"""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from pathlib import Path

from tests.support import Unavailable

from .speed_bench import FULL, QUICK, Bench
from .speed_rows import ROWS


def parse_arguments():
    rows = "\n".join(f"  {name:12} {row.__doc__.splitlines()[0]}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"rows:\n{rows}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--repeat", type=int, metavar="N", help="rounds after one to warm up (default 3; quick, 1)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the harness; judges nothing")
    parser.add_argument("--without", action="append", default=[], metavar="PEER", help="ansible or fabric, say")
    parser.add_argument("--json", type=Path, default=Path("build/speed.json"), metavar="FILE", help="%(default)s")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no row {', '.join(sorted(unknown))}; there are {', '.join(ROWS)}")
    if arguments.repeat is not None and arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    return arguments


def number(value):
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"


def goal_cell(figure, goal, judge):
    if not goal or (goal.peer and goal.peer not in figure.samples):
        return ""
    if goal.peer:
        text = f"{number(figure.against(goal))} × {goal.peer} (limit {number(goal.limit)})"
    else:
        text = f"limit {number(goal.limit)} {figure.unit}"
    return f"{text}: {'missed' if figure.misses(goal) else 'met'}" if judge else text


def markdown(figures, judge):
    rows = [["Work", "orch", "Beside it", "Must", "Aim"], ["---"] * 5]
    for figure in figures:
        medians = {name: f"{number(value)} {figure.unit}".strip() for name, value in figure.medians().items()}
        own = medians.pop("orch")
        others = ", ".join(f"{name} {value}" for name, value in medians.items())
        rows.append([figure.work, own, others, *(goal_cell(figure, goal, judge) for goal in (figure.must, figure.aim))])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    arguments = parse_arguments()
    repeat = arguments.repeat or (1 if arguments.quick else 3)
    figures = []
    records = []
    failed = False
    with Bench(QUICK if arguments.quick else FULL, repeat, arguments.without) as bench:
        for name in arguments.rows or ROWS:
            print(f"{name}...", file=sys.stderr, flush=True)
            try:
                found = list(ROWS[name](bench))
            except (Unavailable, AssertionError) as problem:
                print(f"{name} was not measured: {problem}", file=sys.stderr)
                failed = True
                continue
            figures += found
            print(*markdown(found, not arguments.quick).splitlines()[2:], sep="\n", file=sys.stderr, flush=True)
            records += [{"row": name, **asdict(figure), "medians": figure.medians()} for figure in found]

    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    report = {"format": 1, "machine": machine, "repeat": repeat, "quick": arguments.quick, "figures": records}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Medians of {repeat} interleaved rounds; {machine}.\n\n{markdown(figures, not arguments.quick)}")
    missed = not arguments.quick and any(figure.misses(figure.must) for figure in figures)
    return int(failed or missed)


if __name__ == "__main__":
    sys.exit(main())
