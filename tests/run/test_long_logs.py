"""The quick ways through a long log give what reading every line would."""

import random
import re

import pytest

from orchestrator.node.supervise.logfile import GAP, STDERR, STDOUT, LogFile
from orchestrator.report.curves import training_section
from orchestrator.run.observe import evaluations
from orchestrator.run.observe.grep import Grep
from orchestrator.run.observe.lines import NodeReader
from orchestrator.run.observe.sampling import lines_for_curves
from orchestrator.text import decode, printable

RARE_LINES = [
    b"RuntimeError: bad 7\n",
    b"\x1b[31mRuntime\x1b[0mError: red\n",
    b"Run\x1b]0;title\x07timeError: titled\n",
    b"RuntimeError: drawn over\rall is well\n",
    b"\r 5%|#| 1/9\r 9%|#| 2/9 WARNING\r\n",
    b"odd \xff byte, caf\xc3\xa9\n",
    "\u0130stanbul at 300 \u212a\n".encode(),
]


def stored(folder, chunks):
    log = LogFile(str(folder))
    log.write(0, chunks)
    return log


@pytest.fixture(scope="module", params=[30, 5000])
def mixed_log(request, tmp_path_factory):
    """Two streams that take turns in the middle of their lines."""
    numbers = random.Random(request.param)
    rest = {}
    for stream in (STDOUT, STDERR):
        lines = [b"step %d loss 0.5\n" % step for step in range(3000)]
        for line in RARE_LINES * 2:
            lines.insert(numbers.randrange(len(lines)), line)
        rest[stream] = b"".join(lines) + b"RuntimeError: no newline"
    chunks = []
    while streams := [stream for stream, data in rest.items() if data]:
        stream = numbers.choice(streams)
        size = numbers.randint(1, request.param)
        chunks.append((float(len(chunks)), stream, rest[stream][:size]))
        rest[stream] = rest[stream][size:]
    chunks.insert(20, (20.0, GAP, b"[orch: 9 bytes of output were lost here]\n"))
    return stored(tmp_path_factory.mktemp("log"), chunks)


@pytest.mark.parametrize(
    "pattern",
    [
        *("RuntimeError", r"Error: \w+ \d$", "(?i)warning|runtimeerror", "(bad|red)$", "^step 29", "loss", "lost"),
        *("x?|nothing", "(?i:RUNTIME)Error", r"\\xff", "xff", "(?i)CAFÉ", "Errors?:", r"(?<!Runtime)Error|\d{4} "),
        *("(?i)istanbul", "(?i)300 k"),
    ],
)
def test_grep_finds_what_matching_every_line_finds(mixed_log, pattern):
    every_line = NodeReader(mixed_log, "gpu01", 1, 0.0).read(to_the_end=True)
    lines = [(block.time, line) for block in every_line for line in block.data.split(b"\n")[:-1]]
    expected = [(time, line) for time, line in lines if re.search(pattern, printable(decode(line)))]

    grep = Grep(re.compile(pattern))
    reader = NodeReader(mixed_log, "gpu01", 1, 0.0)
    reader.search = grep if grep.is_quick else None
    blocks = reader.read(to_the_end=True)
    found = [(block.time, line) for block in blocks for line in grep.matching(block.data).split(b"\n")[:-1]]
    assert expected and found == expected


def test_a_search_yields_only_the_lines_that_have_the_word(tmp_path):
    chunks = [(float(step), STDOUT, b"step %d\n" % step) for step in range(20_000)]
    reader = NodeReader(stored(tmp_path, chunks), "gpu01", 1, 0.0)
    reader.search = Grep(re.compile("step 12345"))
    assert [block.data for block in reader.read(to_the_end=True)] == [b"step 12345\n"]


def in_one_line(step):
    return f"step {step}/30000 | loss {step}.5 | lr 1e-05 | tokens 4096\n"


def as_transformers_does(step):
    bar = f"\r 5%|#  | {step}/30000 [00:01<00:09,  2.00s/it]"
    return bar if step % 10 else f"{bar}\r    \r{{'loss': {step}.5}}\n{bar}"


def among_much_else(step):
    return in_one_line(step) if step % 1000 == 0 else f"request {step} was answered within the interval, lossless\n"


@pytest.mark.parametrize(
    ("printed", "fewest"), [(in_one_line, 400), (as_transformers_does, 400), (among_much_else, 30)]
)
def test_the_sample_of_a_long_log_has_true_points_and_every_evaluation(tmp_path, printed, fewest):
    chunks = []
    for step in range(1, 30_001):
        evaluation = f"\n{{'eval_loss': {step}.25}}\n" if step % 3000 == 0 else ""
        chunks.append((2.0 * step, STDOUT, (printed(step) + evaluation).encode()))
    lines = list(lines_for_curves(stored(tmp_path, chunks)))
    assert len(lines) < 5000

    points, results = evaluations.curves(lines)
    with_loss = [point for point in points if point.loss is not None]
    assert len(with_loss) >= fewest and points[-1].step == 30_000
    assert [point for point in with_loss if point.loss != point.step + 0.5] == []
    assert {round(point.seconds_per_step, 1) for point in points[20:]} == {2.0}
    assert results == [(step, {"eval_loss": step + 0.25}) for step in range(3000, 30_001, 3000)]


@pytest.mark.parametrize("steps", [3000, 24_000])  # read whole, and sampled
@pytest.mark.parametrize(
    "printed",
    [
        "step {step} | loss {loss} | lr 1e-05 | tokens 4096",
        "step {step} | z loss 99 | Loss: {loss}. | tokens 4096",
        pytest.param("step {step} | aux loss {step}9 | loss {loss} | tokens 4096", marks=pytest.mark.slow),
        "step:{step} - actor/kl_loss:99 - actor/pg_loss:np.float64({loss})",
        "\x1b[31mstep: {step}  \x1b[32mloss: {loss}\x1b[39m  tokens: 4096",
        "step {step} | loss \x1b[32m{loss}\x1b[0m | lr 1e-05 | tokens 4096",
    ],
)
def test_one_spike_and_one_nan_in_a_long_log_are_shown(tmp_path, printed, steps):
    odd = {1234: "77.5", 1777: "nan", 2345: "1e-3"}
    lines = [printed.format(step=step, loss=odd.get(step, f"1.{step % 7}")) + "\n" for step in range(1, steps)]
    log = stored(tmp_path, [(float(time), STDOUT, line.encode()) for time, line in enumerate(lines)])
    curves = evaluations.curves(lines_for_curves(log))
    losses = {point.step: point.loss for point in curves.points}
    assert len(losses) <= 1000 and (losses[1234], losses[2345]) == (77.5, 0.001)
    assert (
        training_section({"attempt 1": curves}).note == "The loss of attempt 1 was NaN or infinite, first at step 1777."
    )


def test_a_loss_of_minus_infinity_in_a_long_log_is_shown(tmp_path):
    lines = [in_one_line(step).replace("loss 1777.5", "loss -inf") for step in range(1, 24_000)]
    log = stored(tmp_path, [(float(time), STDOUT, line.encode()) for time, line in enumerate(lines)])
    assert [point.step for point in evaluations.curves(lines_for_curves(log)).points if point.diverged] == [1777]
