"""Runs the tests on each mutant, in a fork of one pytest process, until the first fails.

A first pass finds the lines that each test runs, and how long it takes. A mutant then meets only the tests that run its
line, the quickest first, so most die within milliseconds.
"""

from __future__ import annotations

import argparse
import gc
import os
import random
import signal
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from tests.mutation import mutants
from tests.mutation.mutants import Mutant

_REQUIRED_SHARE = 0.9
_LONGEST_WAIT = 30.0  # seconds; a test that waits for ever uses no CPU time
_SLOWER_AT_MOST = 5  # a test that takes so many times its usual CPU time, and a second more, has found an endless loop


class MutationRun:
    """A pytest plugin that takes the place of its loop over the tests."""

    def __init__(self, package: Path, to_try: list[Mutant], seconds: float) -> None:
        self.survivors: list[Mutant] = []
        self.is_complete = False
        self._folder = str(package.resolve())
        self._to_try = to_try
        self._seconds = seconds
        self._tests_by_line: dict[tuple[str, int], list[pytest.Item]] = defaultdict(list)
        self._takes: dict[pytest.Item, float] = {}

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("the tests cannot be collected")
        for test in session.items:
            self._measure(test)
        gc.freeze()
        for mutant in self._to_try:
            if self._survives(mutant):
                self.survivors.append(mutant)
                print(f"line {mutant.line} of {mutant.name}", flush=True)
        self.is_complete = True
        return True

    def _measure(self, test: pytest.Item) -> None:
        lines = set()

        def trace(frame: Any, event: str, argument: object) -> Any:
            if not frame.f_code.co_filename.startswith(self._folder):
                return None
            lines.add((frame.f_code.co_filename, frame.f_lineno))
            return trace

        began = time.process_time()
        sys.settrace(trace)
        threading.settrace(trace)
        try:
            _run(test)
        finally:
            sys.settrace(None)
            threading.settrace(None)
        self._takes[test] = time.process_time() - began
        for line in lines:
            self._tests_by_line[line].append(test)

    def _survives(self, mutant: Mutant) -> bool:
        tests = sorted(self._tests_by_line[mutant.path, mutant.line], key=self._takes.__getitem__)
        child = os.fork()
        if child:
            return os.waitpid(child, 0)[1] == 0
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            mutant.plant()
        except Exception as error:
            print(f"This mutant cannot be planted, and counts as a survivor: {error!r}", flush=True)
            os._exit(0)
        try:
            for test in tests:
                if time.process_time() > self._seconds:
                    break
                signal.setitimer(signal.ITIMER_PROF, 1 + _SLOWER_AT_MOST * self._takes[test])
                signal.setitimer(signal.ITIMER_REAL, _LONGEST_WAIT)
                _run(test)
            os._exit(0)
        finally:
            os._exit(1)


def _run(test: pytest.Item) -> None:
    """Run a test with its fixtures, and raise what it raises. Reporting a failure would take longer than the test."""
    test._initrequest()
    test.session._setupstate.setup(test)
    test.runtest()
    test.session._setupstate.teardown_exact(None)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description="Count the bugs that tests notice.")
    parser.add_argument("package", type=Path, help="the folder or file to mutate")
    parser.add_argument("tests", nargs="+")
    parser.add_argument("--survivors", action="store_true", help="try only those of the last run")
    parser.add_argument("--seconds", type=float, default=5.0, help="of CPU time for each mutant, at most")
    parser.add_argument("--sample", type=int, help="try only so many mutants, drawn at random")
    parser.add_argument("--seed", type=int, default=0, help="of the sample")
    options = parser.parse_args()

    every = list(mutants.of_package(options.package))
    if options.sample:
        drawn = random.Random(options.seed).sample(range(len(every)), min(options.sample, len(every)))
        every = [every[index] for index in sorted(drawn)]
    record = Path(".pytest_cache") / f"survivors-of-{options.package.name}.txt"
    to_try = every
    if options.survivors:
        names = set(record.read_text().splitlines())
        to_try = [mutant for mutant in every if mutant.name in names]
    run = MutationRun(options.package, to_try, options.seconds)
    pytest.main(["-qq", "-s", "--no-summary", *options.tests], plugins=[run])
    if not run.is_complete:
        return 2

    record.parent.mkdir(exist_ok=True)
    record.write_text("".join(f"{mutant.name}\n" for mutant in run.survivors))
    killed = len(every) - len(run.survivors)
    print(f"The tests kill {killed} of {len(every)} mutants: {killed / len(every):.1%}. The survivors are above.")
    return 0 if killed >= _REQUIRED_SHARE * len(every) else 1


if __name__ == "__main__":
    sys.exit(main())
