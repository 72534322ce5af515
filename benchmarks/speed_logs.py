"""The rows about reading long logs: `why`, `logs --grep` and `report`, beside grep and a loop in Python."""

import functools
import json
import random

from .speed_bench import Figure, Goal, measure

LOOP = "a Python loop"
READ_LINES = """\
import sys

for path in sys.argv[1:]:
    with open(path, encoding="utf-8", newline="\\n") as file:
        for line in file:
            pass
"""
FAILURE = """\
[rank3]: Traceback (most recent call last):
[rank3]:   File "/srv/train.py", line 88, in <module>
[rank3]:     batch = rows["text"]
[rank3]: KeyError: 'text'
"""
EVALUATE_EVERY = 5000  # steps
REDRAW_EVERY = 4


def write_log(path, steps):
    """Writes a trainer's output: a line a step, a progress bar that is redrawn, and now and then an evaluation."""
    numbers = random.Random(1)
    with path.open("w", encoding="utf-8") as file:
        for step in range(1, steps + 1):
            if step % REDRAW_EVERY == 0:
                percent = 100 * step // steps
                bar = ("█" * (percent // 10)).ljust(10)
                times = f"{step // 3600}:{step // 60 % 60:02}:{step % 60:02}<{(steps - step) // 3600}:00:00"
                file.write(f"\r{percent:3}%|{bar}| {step}/{steps} [{times}, {1 + numbers.random():.2f}s/it]\r")
            file.write(
                f"[INFO] step {step}/{steps} | loss {1 + numbers.random():.4f} | grad_norm {numbers.random():.4g}"
                f" | lr {numbers.random() / 1e4:.3e} | memory {60 + numbers.random():.1f} GiB\n"
            )
            if step % EVALUATE_EVERY == 0:
                file.write(f"{{'eval_loss': {1 + numbers.random():.4f}, 'eval_runtime': 12.5}}\n")
    return path


def _beside(bench, controller, commands):
    """Returns the seconds of each command, and orch's last use."""
    taken = bench.rounds(commands, lambda name: measure(controller, commands[name]))
    return {name: [usage.seconds for usage in usages] for name, usages in taken.items()}, taken["orch"][-1]


def _memory(command, usage):
    return Figure(f"Controller memory, `orch {command}`", "MB", {"orch": [usage.megabytes]}, Goal(300), Goal(150))


@functools.cache
def _stored_run(bench):
    """Returns a controller whose one run printed the usual number of lines on each of two hosts, and its saved logs."""
    controller = bench.cluster(2).new_controller()
    log = write_log(controller.folder / "training.log", bench.sizes.lines)
    measure(controller, ["orch", "up", controller.inventory(), "--", "cat", log])
    log.unlink()
    measure(controller, ["orch", "logs", "--out", "saved", "--tail", "1"])
    return controller, sorted((controller.cwd / "saved/nodes").iterdir())


def why(bench):
    """`orch why` on one long file that ends in an exception."""
    controller = bench.cluster(2).new_controller()
    log = write_log(controller.folder / "failed.log", bench.sizes.lines)
    with log.open("a") as file:
        file.write(FAILURE)
    commands = {"orch": ["orch", "why", log, "--json"], LOOP: ["python", "-c", READ_LINES, log]}
    seconds, usage = _beside(bench, controller, commands)
    log.unlink()
    assert json.loads(usage.head)["cause"] == "KeyError: 'text'", usage.head
    yield Figure(f"`orch why` on a file of {bench.sizes.lines:,} lines", "s", seconds, Goal(6, LOOP), Goal(2, LOOP))
    yield _memory("why", usage)


def grep(bench):
    """`orch logs --grep` for the evaluations of a long run, beside grep on its saved logs."""
    controller, saved = _stored_run(bench)
    commands = {"orch": ["orch", "logs", "--grep", "eval_loss"], "grep": ["grep", "eval_loss", *saved]}
    seconds, usage = _beside(bench, controller, commands)
    assert usage.lines == 2 * (bench.sizes.lines // EVALUATE_EVERY), f"orch found {usage.lines} lines"
    work = f"`orch logs --grep` in {2 * bench.sizes.lines:,} lines"
    yield Figure(work, "s", seconds, Goal(5, "grep"), Goal(2, "grep"))
    yield _memory("logs --grep", usage)

    words = "Error|Traceback|nan|eval_loss"
    commands = {"orch": ["orch", "logs", "--grep", words], "grep": ["grep", "-E", words, *saved]}
    seconds, _ = _beside(bench, controller, commands)
    yield Figure("The same, for any of four words", "s", seconds, Goal(5, "grep"), Goal(2, "grep"))


def report(bench):
    """`orch report` of a long run, beside a loop that reads its saved logs."""
    controller, saved = _stored_run(bench)
    commands = {"orch": ["orch", "report", "--out", "report.html"], LOOP: ["python", "-c", READ_LINES, *saved]}
    seconds, usage = _beside(bench, controller, commands)
    page = (controller.cwd / "report.html").read_text()
    assert f"{bench.sizes.lines} of {bench.sizes.lines}" in page, "the report lacks the last step"
    yield Figure(f"`orch report` of {2 * bench.sizes.lines:,} lines", "s", seconds, Goal(8, LOOP), Goal(2, LOOP))
    yield _memory("report", usage)


ROWS = (why, grep, report)
