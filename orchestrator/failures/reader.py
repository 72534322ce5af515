"""Reads one node's log in one pass, and keeps the few lines that could explain a failure.

A log may have millions of lines. While nothing is wrong, a line is read only if it has one of the signatures'
keywords (`skimming.py`). After an error every line is read, to see whether the job goes on (`survival.py`).
"""

import math
import re
from collections import deque
from itertools import dropwhile, islice

from orchestrator.failures import library_trail, phrases, signatures, stop_notices, waiting
from orchestrator.failures.clues import LONG_LIFETIME, MOST_CLUES, SHORT_LIFETIME, Clue
from orchestrator.failures.collector import Collector
from orchestrator.failures.launchers import Death, LauncherLog
from orchestrator.failures.missing_ranks import RankReports
from orchestrator.failures.model import Log
from orchestrator.failures.prefixes import TRACEBACK, ParsedLine, Prefixes
from orchestrator.failures.progress import Tracker, loss_in
from orchestrator.failures.signatures.model import Signature
from orchestrator.failures.skimming import Skimmer, split_lines
from orchestrator.failures.survival import Survival
from orchestrator.failures.tracebacks import FRAME, Traceback, Tracebacks
from orchestrator.failures.world_size import WorldSize, world_size_in
from orchestrator.text import decode, printable

_KEYWORD = re.compile("|".join(map(re.escape, signatures.KEYWORDS)))
_PROGRESS_BAR = re.compile(r"^.{0,200}?\d%\|[^|]*\|[^\[]{0,40}\[[^\]]*\]")
_SYNTAX_ERRORS = ("SyntaxError", "IndentationError", "TabError")
# torch's excepthook writes this before an uncaught exception. torchrun's own prefix has no space.
_EXCEPTHOOK_PREFIX = re.compile(r"\[rank\d+\]: $")
_MESSAGE_FOLLOWS = re.compile(r":$|validation errors? for \w+$")
_LOW_LOG_LEVEL = re.compile(r"\b(?:INFO|DEBUG)\b")
# A scheduler may print this only after its signal has arrived.
_REASON_FOR_A_SIGNAL = re.compile(r"CANCELLED AT \S+ DUE TO|its time limit|job killed")
_LINES_OF_A_MESSAGE = 4  # after an exception's first
_LINES_THAT_SHOW_THE_LOSS = 16  # at the end of a block
_LINES_THAT_ANNOUNCE_A_STOP = 16
_LIFETIME_OF_A_MILD_ERROR = 2  # one more line may give a hint
_LIFETIME_OF_A_TIME_LIMIT = 50 * LONG_LIFETIME  # a job may train on between Slurm's TERM and its KILL
_LONGEST_LINE = 4000
_RECENT_LINES = 128
_TAIL_LINES = 3


class LogReader:
    """What one node's log says. The constructor reads all of it, and then `stderr` if that was kept apart."""

    def __init__(self, lines: Log, first_rank: int | None = None, stderr: Log | None = None) -> None:
        self.launcher = LauncherLog(first_rank)
        self.rank_reports = RankReports()
        self.library_trail = library_trail.LibraryTrail()
        self.nan: Clue | None = None  # where the loss became NaN, if it stayed so
        self.world_size: WorldSize | None = None  # the largest that any line reports
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)  # the last lines that are not empty

        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)  # stops growing once a launcher reports a death
        self._prefixes = Prefixes(first_rank)
        self._tracebacks = Tracebacks()
        self._skimmer = Skimmer()
        self._survival = Survival(self.launcher, self._recent)
        self._collector = Collector(self.launcher, self._survival)
        self._lines_read = 0
        self._first_error: Clue | None = None
        self._fatal_error: Clue | None = None
        self._mild_error: Clue | None = None  # it counts only as the last words of a log with no training
        self._nccl_warning: Clue | None = None
        self._stop_notice: tuple[Clue, Death] | None = None
        self._has_trained = False
        self._has_had_nan = False
        self._open_messages: dict[tuple[int | None, str], Clue] = {}  # unknown exceptions, by rank and process
        self._awaits_message: Clue | None = None  # an exception whose first line was only a heading
        self._line_before = b""  # it may announce a traceback, even if it was passed over
        self._echoed = ""  # what the shell's trace has just said that the script will print
        self._after_last_error_heading: set[int | None] = set()  # ranks; "Last error:" has its text on the next line

        self._read_stream(lines)
        if stderr is not None:
            self._read_separate_stderr(stderr)

    @property
    def clues(self) -> list[Clue]:
        """The exceptions and known errors, oldest first. Some may be marked as outlived."""
        return self._collector.clues

    @property
    def first_error(self) -> Clue | None:
        """The first line that sounds like an error, has no signature, and was not outlived."""
        return _unless_outlived(self._first_error)

    @property
    def fatal_error(self) -> Clue | None:
        """A line that sounds like the end of a process, has no signature, and was not outlived."""
        mild_error = None if self._has_trained else self._mild_error
        return _unless_outlived(self._fatal_error) or _unless_outlived(mild_error)

    @property
    def stop_notice(self) -> Death | None:
        """The signal that a process or its shell told of, if the job did not go on after it."""
        if not self._stop_notice:
            return None
        clue, death = self._stop_notice
        return None if clue.outlived else death

    @property
    def only_helpers_were_cancelled(self) -> bool:
        """True if training had finished, and then Slurm ended a step that was left, or the script cancelled itself."""
        by_the_script = any(raw.startswith("+ scancel ") for raw in self._recent)
        if self.launcher.job_cancelled and not by_the_script:
            return False
        for raw in reversed(self._recent):
            if phrases.TRAINING_ENDED.search(raw):
                return True
            if loss_in(raw) is not None or phrases.BEGINS_WORK.match(raw):  # another stage had begun
                return False
        return False

    def last_words(self, rank: int | None) -> str | None:
        """Return the last line that this rank may have printed before it died, as `sys.exit("why")` does."""
        for raw in reversed(self._recent):
            line = self._prefixes.split(_as_displayed(raw))
            if line.rank in (None, rank) and not (phrases.AFTERMATH.match(line.text) or _is_shell_trace(line)):
                return line.text
        return None

    @property
    def _must_read_every_line(self) -> bool:
        return bool(
            self._survival.watched
            or self._tracebacks.unfinished
            or self.launcher.in_summary
            or self.launcher.may_restart
        )

    def _read_stream(self, log: Log) -> None:
        for time, text in log:
            block = text.encode(errors="backslashreplace") if isinstance(text, str) else text
            self._read_block(time, block)
        self._note_training(_RECENT_LINES)
        for raw in self._recent:  # a rank that hangs prints no error, so only its ordinary lines show where it ran
            self.rank_reports.add_rank(self._prefixes.split(_as_displayed(raw)).rank)

    def _read_separate_stderr(self, stderr: Log) -> None:
        """Read a file whose lines may have come at any time. The other file says only how far the job got."""
        has_finished = self._survival.training_has_finished()
        stdout_has_trained = self._has_trained
        self._survival.begin_other_stream()
        self._tracebacks.unfinished.clear()
        self._open_messages.clear()
        self._awaits_message = None
        lines_of_stdout = self._lines_read
        self._read_stream(stderr)

        if has_finished:
            self._stop_notice = None
        if self._fatal_error and self._fatal_error.short_lived and has_finished:
            self._fatal_error.outlived = True
        for clue in self.clues:
            if clue.number <= lines_of_stdout:
                continue
            caught = clue.traceback if clue.traceback and clue.traceback.was_caught else None
            if has_finished and (caught or clue.short_lived):
                clue.handled = True
            elif stdout_has_trained and caught and caught.logged_as_error and not clue.precise:
                clue.handled = True

    def _read_block(self, time: float | None, block: bytes) -> None:
        """Read the lines that are worth it, and all that follow an error until the job has outlived it."""
        numbers = self._skimmer.worth_reading(block)
        if not numbers and not self._must_read_every_line:
            block = _last_lines(block)
        lines = split_lines(block)
        if self._has_had_nan:  # lines with a loss are routine by now, and the latest say whether it stayed NaN
            numbers = sorted({*numbers, *range(max(0, len(lines) - _LINES_THAT_SHOW_THE_LOSS), len(lines))})

        done = 0
        for number in [*numbers, len(lines)]:
            while done < number and self._must_read_every_line:
                self._read_raw(time, lines[done])
                done += 1
            if done < number:
                self._remember(lines[max(done, number - _RECENT_LINES) : number])
                done = number
            if done == number < len(lines):
                self._read_unless_routine(time, lines[number], is_last=number >= len(lines) - _LINES_THAT_SHOW_THE_LOSS)
                done += 1
        shown = (_as_displayed(decode(line[-_LONGEST_LINE:])) for line in lines[-10:])
        self.tail.extend(line for line in shown if line and not phrases.SHELL_TRACE.match(line))
        self._note_training(min(len(lines), _LINES_THAT_SHOW_THE_LOSS))

    def _read_unless_routine(self, time: float | None, line: bytes, is_last: bool) -> None:
        if self._must_read_every_line or (is_last and self._has_had_nan):
            self._read_raw(time, line)
        elif self._skimmer.is_routine(line):
            self._remember([line])
        else:
            self._read_raw(time, line)
            if not self._must_read_every_line:
                self._skimmer.note_harmless(line)

    def _read_raw(self, time: float | None, line: bytes) -> None:
        self._read_line(time, printable(decode(line[: 4 * _LONGEST_LINE])[:_LONGEST_LINE]))
        self._remember([line])

    def _remember(self, lines: list[bytes]) -> None:
        self._line_before = lines[-1]
        if not (self.launcher.deaths or self.launcher.stopped_pids):
            self._recent.extend(decode(line[-_LONGEST_LINE:]) for line in lines)

    def _note_training(self, lines_to_look_at: int) -> None:
        if not self._has_trained:
            latest = islice(reversed(self._recent), lines_to_look_at)
            self._has_trained = any(point.step or point.loss is not None for point in Tracker().follow(latest))

    def _read_line(self, time: float | None, raw: str) -> None:
        """Hand a line to whatever it belongs to: the launcher, a traceback, a signature, or none of them."""
        line = self._prefixes.split(_PROGRESS_BAR.sub("", raw) if "%|" in raw else raw)
        if _is_shell_trace(line):
            self._echoed = line.text.partition("+ echo ")[2].strip("'")
            if phrases.STARTS_A_PROGRAM.search(line.text):
                self._survival.outlive_last_words()
            elif phrases.SCRIPT_FAILS.match(line.text):
                self._note_that_the_script_failed(time, line)
            return
        self._lines_read += 1
        if self._survival.trained_after_giving_up and phrases.ATTEMPT_ENDED.search(line.text):
            self._collector.begin_new_attempt()
        self.rank_reports.read(line.rank, line.text)
        self.library_trail.read(line.text)
        if not self._tracebacks.ends_clean_up(line) and self.launcher.read(time, line.text, line.rank):
            return
        if self.launcher.in_summary:  # a script with @record has its traceback repeated there
            line = ParsedLine(line.text.removeprefix("  "), rank=self.launcher.summary_rank)
        self._complete_message(line)
        self._read_below_exception(line)
        self._read_original_error(line)
        self._read_library_error(line)

        goes_on = bool(phrases.GOES_ON.search(line.text))
        is_warning = goes_on or bool(phrases.WARNING.search(line.prefix + line.text))
        traceback = self._tracebacks.read(line)
        if TRACEBACK in raw:
            self._note_logger(line, raw, is_warning)
        if isinstance(traceback, Traceback):
            self._read_exception(time, line, traceback)
            return
        if traceback:  # the line is part of one that has not ended
            return

        signature = signatures.match(line.text) if _KEYWORD.search(line.text.lower()) else None
        if signature and signature.role != "echo":
            clue = self._new_clue(signature, time, line)
            clue.doubtful = signature.warning or (is_warning and signature.role != "stall")
            self._collector.add(clue)
        elif not goes_on and (notice := stop_notices.read(time, line.text)):
            self._note_stop_notice(notice, line)
        elif not self.launcher.in_summary:
            self._read_ordinary(time, line, raw, harmless=is_warning or bool(signature))

    def _complete_message(self, line: ParsedLine) -> None:
        """Append this line to the last exception, if that one's first line was only a heading."""
        clue = self._awaits_message
        if not clue or not line.text:
            return
        if line.process != clue.process or (line.rank or clue.rank) != clue.rank:
            return
        self._awaits_message = None
        if line.text.startswith("-- Process ") and clue in self.clues:  # torch's spawn: the child's error follows
            self.clues.remove(clue)
            return
        if FRAME.match(line.text) or TRACEBACK in line.text:
            return
        if line.text[0] in " \t" or " " in clue.line:
            clue.line = f"{clue.line} {line.text.strip()}"
            if not clue.precise:
                assert clue.traceback
                wait = clue.signature if clue.kind in waiting.KINDS_OF_WAITING else None
                wait = wait or waiting.signature_of_wait(clue.line, clue.traceback)
                clue.signature = signatures.match(clue.line) or wait

    def _read_below_exception(self, line: ParsedLine) -> None:
        """Keep the lines below a vague exception, which may show that it only ended a wait."""
        writer = (line.rank, line.process)
        clue = self._open_messages.get(writer)
        if not clue:
            return
        assert clue.traceback
        if not line.text or TRACEBACK in line.text or len(clue.below) >= _LINES_OF_A_MESSAGE or clue.precise:
            del self._open_messages[writer]
            return
        clue.below.append(line.text.strip())
        # The library's own errors are placed by its trail, whatever follows them.
        if clue.kind != "collective-error" and (clue.kind in waiting.KINDS_OF_WAITING or not clue.signature):
            if waiting.raised_in_a_collective(clue.traceback) or clue.signature:
                clue.signature = waiting.signature_of_wait(clue.message, clue.traceback) or clue.signature

    def _read_original_error(self, line: ParsedLine) -> None:
        """Replace the message of an ImportError that gives a page of advice first and its reason last, as NumPy's."""
        reason = line.text.removeprefix("Original error was: ")
        if reason != line.text and self.clues and self.clues[-1].line.startswith("ImportError"):
            clue = self.clues[-1]
            clue.line = f"ImportError: {reason}"
            clue.signature = signatures.match(clue.line)

    def _note_logger(self, line: ParsedLine, raw: str, is_warning: bool) -> None:
        """Mark a traceback that a logger starts on this line, or has announced on the one before."""
        traceback = self._tracebacks.unfinished.get((line.rank, line.process))
        if not traceback:
            return
        before = printable(decode(self._line_before[:_LONGEST_LINE]))
        if is_warning or _LOW_LOG_LEVEL.search(raw) or phrases.GOES_ON.search(before) or _warns_of_an_error(before):
            traceback.survivable = True
        was_announced = phrases.LOGGED_ERROR.search(before) and not phrases.WINDS_UP.search(before)
        if was_announced or phrases.LOGGED_ERROR.search(raw):
            traceback.logged_as_error = True

    def _read_library_error(self, line: ParsedLine) -> None:
        if line.rank in self._after_last_error_heading and line.text.strip():
            own_clues = [clue for clue in self.clues if line.rank is None or clue.rank == line.rank]
            for clue in own_clues[-2:]:
                clue.library_error = line.text.strip()
        self._after_last_error_heading.discard(line.rank)
        if line.text == "Last error:":
            self._after_last_error_heading.add(line.rank)

    def _new_clue(self, signature: Signature | None, time: float | None, line: ParsedLine) -> Clue:
        clue = Clue(signature, line.text, time, line.rank, process=line.process, host=line.host)
        clue.number = self._lines_read
        clue.before_any_death = not self.launcher.deaths
        if clue.kind == "collective-error" and (warning := _unless_outlived(self._nccl_warning)):
            clue.library_error = warning.line
        elif clue.kind == "collective-error":
            clue.library_error = library_trail.warning_quoted_in(line.text)
        if clue.role == "stall":
            clue.lifetime = SHORT_LIFETIME
        elif clue.kind == "time-limit":
            clue.lifetime = _LIFETIME_OF_A_TIME_LIMIT
        follows_a_signal = self.launcher.signalled and not _REASON_FOR_A_SIGNAL.search(line.text)
        if follows_a_signal or (clue.role != "cause" and self._survival.training_has_finished()):
            clue.late = True
        return clue

    def _read_exception(self, time: float | None, line: ParsedLine, traceback: Traceback) -> None:
        """Make a clue of the line that ends a traceback."""
        known = signatures.match(line.text, "\n".join(traceback.frames))
        is_vague = not known or known.role == "wrapper" or known is signatures.BY_KIND["collective-error"]
        wait = waiting.signature_of_wait(line.text, traceback) if is_vague else None
        if known is signatures.BY_KIND["rendezvous-timeout"] and waiting.job_had_formed(traceback):
            known = signatures.BY_KIND["collective-timeout"]  # later collectives use the same store
        if known and wait and wait.kind == "wait-timeout" and line.rank is None:
            wait = None  # a parent that waited for its child says so better
        clue = self._new_clue(wait or known, time, line)
        if is_vague and len(self._open_messages) < MOST_CLUES:
            self._open_messages[line.rank, line.process] = clue
        if line.text == "KeyboardInterrupt" and traceback.uncaught and not self._survival.training_has_finished():
            self.launcher.interrupted(time, line.text)
        traceback.frames.clear()
        clue.traceback = traceback
        clue.context = traceback.shown
        clue.host = traceback.host or line.host
        if traceback.rank is not None:
            clue.rank = traceback.rank
        if not clue.context and line.text.startswith(_SYNTAX_ERRORS):
            clue.context = self._place_of_syntax_error()
        self._awaits_message = clue if _MESSAGE_FOLLOWS.search(line.text) else None

        if _EXCEPTHOOK_PREFIX.search(line.prefix):
            traceback.uncaught = True
        if phrases.WARNING.search(line.prefix):
            traceback.survivable = True
        clue.handled = clue.role == "cause" and not traceback.uncaught and self._survival.outlived_before(clue)
        clue.doubtful = traceback.clean_up or (not traceback.uncaught and traceback.survivable)
        self._collector.add_exception(clue)

    def _place_of_syntax_error(self) -> list[str]:
        """Return the file and source line of a syntax error in the main script, which has no traceback."""
        before = [self._prefixes.split(printable(raw)).text for raw in list(self._recent)[-3:]]
        return list(dropwhile(lambda text: not FRAME.match(text), before))[:2]

    def _read_ordinary(self, time: float | None, line: ParsedLine, raw: str, harmless: bool) -> None:
        """Read a line with no signature: it is an unknown error, or else a sign that the job goes on."""
        self._note_world_size(line.text)
        loss = loss_in(raw)
        if loss is not None:
            if math.isfinite(loss):
                self.nan = None
            elif not self.nan:
                self.nan = Clue(None, line.text or raw, time, line.rank)
                self._has_had_nan = True
        self._doubt_if_the_job_goes_on(line.text)
        if library_trail.reached_the_caller(line.text) and not self.fatal_error:
            if warning := _unless_outlived(self._nccl_warning):
                self._keep_fatal_error(time, line._replace(text=f"NCCL WARN {warning.line}"), SHORT_LIFETIME)

        if not harmless:
            self._note_nccl_warning(time, line)
            if loss is None and self._note_unknown_error(time, line):
                return
        if self._echoed and line.text == self._echoed:  # a script says "done" after a failure too
            return
        if self._survival.watched or self.launcher.may_restart:
            was_watching = bool(self._survival.watched)
            self._survival.note_line(line, raw, loss)
            if was_watching and not self._survival.watched:
                self._tracebacks.unfinished.clear()

    def _note_stop_notice(self, notice: Death, line: ParsedLine) -> None:
        """Keep the first notice of a signal, unless the job had finished or was shutting down of its own accord."""
        latest = islice(reversed(self._recent), _LINES_THAT_ANNOUNCE_A_STOP)
        is_expected = any(phrases.WINDS_UP.search(raw) and phrases.GOES_ON.search(raw) for raw in latest)
        if self.stop_notice or is_expected or self._survival.training_has_finished():
            return
        clue = self._new_clue(None, notice.time, line)
        if line.process:  # one worker of many
            clue.lifetime = SHORT_LIFETIME
        notice.late = bool(self.launcher.deaths)
        self._stop_notice = clue, notice
        self._survival.watch(clue)

    def _note_that_the_script_failed(self, time: float | None, line: ParsedLine) -> None:
        """Take a script's last words for its error, if nothing else says why it exits with one."""
        if not (self.fatal_error or self.launcher.deaths):
            words = self.last_words(line.rank) or line.text
            self._keep_fatal_error(time, line._replace(text=words), SHORT_LIFETIME)

    def _note_world_size(self, text: str) -> None:
        reported = world_size_in(text)
        if reported and (not self.world_size or reported.order > self.world_size.order):
            self.world_size = reported

    def _doubt_if_the_job_goes_on(self, text: str) -> None:
        """Doubt the last clue if the line right after it says something like "retrying"."""
        if not self.clues:
            return
        last = self.clues[-1]
        if self._survival.activity_since(last) or not phrases.GOES_ON.search(text):
            return
        if last.traceback:
            handled = not last.uncaught or last.may_be_optional
        else:
            handled = "retry" in text.lower()
        if handled:
            last.doubtful = True

    def _note_nccl_warning(self, time: float | None, line: ParsedLine) -> None:
        if "NCCL WARN " not in line.text:
            return
        if self._nccl_warning:
            self._survival.unwatch(self._nccl_warning)
        self._nccl_warning = Clue(None, line.text.partition("NCCL WARN ")[2], time, line.rank)
        self._survival.watch(self._nccl_warning)

    def _note_unknown_error(self, time: float | None, line: ParsedLine) -> bool:
        """Keep the line as `first_error` or `fatal_error` if it fits. Return whether it sounds like an error."""
        text = line.text
        is_fatal = bool(phrases.FATAL.search(text))
        is_serious = is_fatal or bool(text and (phrases.SERIOUS.search(text) or "ERROR" in line.prefix))
        if not is_serious and _may_give_up(line) and not self._has_trained:
            self._keep_mild_error(time, line)
        elif not is_serious and not phrases.ERROR.search(text):
            return False
        if not self.first_error:
            self._first_error = self._new_clue(None, time, line)
            self._survival.watch(self._first_error)

        kept = _unless_outlived(self._fatal_error)
        if is_fatal:
            if not kept or kept.short_lived:
                self._keep_fatal_error(time, line, LONG_LIFETIME)
        elif is_serious and not kept:
            is_familiar = self._survival.outlived_before(Clue(None, text, time, line.rank))
            if not self._survival.training_has_finished() and not is_familiar:
                lifetime = 1 if phrases.ABOUT_ONE_ITEM.search(text) else SHORT_LIFETIME
                self._keep_fatal_error(time, line, lifetime)
        return True

    def _keep_mild_error(self, time: float | None, line: ParsedLine) -> None:
        if not _unless_outlived(self._mild_error) and not self._survival.training_has_finished():
            self._mild_error = self._new_clue(None, time, line)
            self._mild_error.lifetime = _LIFETIME_OF_A_MILD_ERROR
            self._survival.watch(self._mild_error)

    def _keep_fatal_error(self, time: float | None, line: ParsedLine, lifetime: int) -> None:
        self._fatal_error = self._new_clue(None, time, line)
        self._fatal_error.infer_rank()
        self._fatal_error.lifetime = lifetime
        self._survival.watch(self._fatal_error)


def _unless_outlived(clue: Clue | None) -> Clue | None:
    return clue if clue and not clue.outlived else None


def _last_lines(block: bytes) -> bytes:
    """Return the end of a long block, from the start of a line."""
    if len(block) <= _LONGEST_LINE:
        return block
    return block[block.rfind(b"\n", 0, -_LONGEST_LINE) + 1 :]


def _is_shell_trace(line: ParsedLine) -> bool:
    return bool(phrases.SHELL_TRACE.match(line.text))


def _may_give_up(line: ParsedLine) -> bool:
    """Return True if a line says that something could not be done, and not what is done in its place."""
    if not phrases.GIVES_UP.search(line.text) or phrases.MAKES_DO.search(line.text):
        return False
    return not _LOW_LOG_LEVEL.search(line.prefix + line.text) and not phrases.AFTERMATH.match(line.text)


def _as_displayed(raw: str) -> str:
    """Return what a terminal would be left showing of a line: the text after its last carriage return."""
    return printable(raw.rstrip().rpartition("\r")[2])


def _warns_of_an_error(raw: str) -> bool:
    """Return True for a logger's warning that mentions an error."""
    is_logged = "WARN" in raw or raw.startswith("[W 20")
    return bool(is_logged and phrases.WARNING.search(raw) and phrases.ERROR.search(raw))
