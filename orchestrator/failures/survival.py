"""Tracks which errors a job outlived. An error that the job outlived is no cause.

The job outlived an error if it went on with steps or requests, printed much more, or was restarted by torchrun and
trained on. Logs may have no times, so "after" is measured in *activity*: a line counts as 1, and a step as many lines.
"""

import re
from collections import deque

from orchestrator.failures import library_trail, phrases
from orchestrator.failures.clues import LONG_LIFETIME, MOST_CLUES, SHORT_LIFETIME, Clue
from orchestrator.failures.launchers import LauncherLog
from orchestrator.failures.prefixes import ParsedLine
from orchestrator.failures.progress import Tracker
from orchestrator.text import printable

_COUNT_OF_A_BAR = re.compile(r"\| *(\d{1,12})/\d+ \[")
_ACTIVITY_OF_A_STEP = 30
_STEPS_THAT_SHOW_A_RESTART = 3
_LINES_TO_CATCH_UP_ON = 8
_LONGEST_MESSAGE = 12  # lines; more than these after an exception are no part of it


class Survival:
    """Watches the errors of one log, and marks each as `outlived` once enough has happened after it."""

    def __init__(self, launcher: LauncherLog, recent_lines: deque[str]) -> None:
        self.watched: deque[Clue] = deque(maxlen=MOST_CLUES)
        self.activity = 0
        self.trained_after_giving_up = False  # steps followed torchrun's final report
        self._launcher = launcher
        self._recent_lines = recent_lines  # the reader keeps these up to date
        self._progress = Tracker()
        self._finished = False
        self._steps_since_death = 0
        self._bar_count: int | None = None  # of the last progress bar since the latest error
        self._outlived_shapes: set[str] = set()

    def watch(self, clue: Clue) -> None:
        if not self.watched:
            self._catch_up()
        clue.seen_at = self.activity
        self._bar_count = None
        self.watched.append(clue)

    def unwatch(self, clue: Clue) -> None:
        if clue in self.watched:
            self.watched.remove(clue)

    def activity_since(self, clue: Clue) -> int:
        return self.activity - clue.seen_at

    def outlived_before(self, clue: Clue) -> bool:
        """Return True if the job has lived through an error like this one, so that it is no sign of death."""
        return _shape(clue) in self._outlived_shapes

    def training_has_finished(self) -> bool:
        if not self.watched:
            self._catch_up()
        return self._finished

    def begin_other_stream(self) -> None:
        """Stop watching, because the lines that follow were not printed after those so far."""
        self.watched.clear()
        self._progress = Tracker()
        self._launcher.may_restart = False

    def note_line(self, line: ParsedLine, raw: str, loss: float | None) -> None:
        """Count a line that is no error as a sign of life. `raw` is the line with its prefix and progress bar."""
        text = line.text
        has_bar = "%|" in raw
        stepped, reported_loss = self._read_progress(text, raw, loss)
        trained = not has_bar and (stepped or reported_loss)  # a bar may be drawn once more by a dying process
        is_sign_of_life = not phrases.AFTERMATH.match(text) and not phrases.ADVICE.match(text)

        if phrases.FINISHED.search(text):
            self._finished = True
            if not any(self._only_the_script_went_on(clue, text) for clue in self.watched):
                self.activity += LONG_LIFETIME
        elif stepped or trained:
            self._note_step()
        elif is_sign_of_life and not phrases.SCRIPT_ENDED.search(text):
            self.activity += 1

        at_work = self._bar_has_moved(raw) if has_bar else bool(phrases.AT_WORK.search(text))
        begins_work = has_bar or bool(phrases.BEGINS_WORK.match(text))
        makes_do = text.startswith(" ") and text.lstrip().startswith("will ")  # the error's second line
        wait_is_over = bool(phrases.WAIT_IS_OVER.search(raw))
        for clue in list(self.watched):
            if (
                self.activity_since(clue) >= clue.lifetime
                or (trained and clue.catchable)
                or (clue.kind == "time-limit" and phrases.TRAINER_ENDED.search(text))
                or (trained and clue.process and clue.process == line.process and clue.traceback)  # it was quoted
                or ((begins_work or makes_do) and clue.lifetime < SHORT_LIFETIME)
                or (" 0%|" in raw and clue.short_lived and not clue.signature)  # a new progress bar
                or (at_work and clue.catchable and not (clue.precise or clue.confirmed))
                or (wait_is_over and clue.short_lived)
                or (wait_is_over and clue.catchable and library_trail.same_writer(clue.line, text))
            ):
                self._outlive(clue)
        if is_sign_of_life and not phrases.WINDS_UP.search(text):
            self._judge_by_process(line)

    def _bar_has_moved(self, raw: str) -> bool:
        """Return True if this progress bar has counted on since the last one. A dying process only draws it again."""
        before = self._bar_count
        found = _COUNT_OF_A_BAR.search(raw)
        self._bar_count = int(found[1]) if found else None
        return before is not None and self._bar_count is not None and self._bar_count > before

    def outlive_last_words(self) -> None:
        """Mark as outlived the unknown errors that count only at the end of a log."""
        for clue in list(self.watched):
            if clue.short_lived and not clue.signature:
                self._outlive(clue)

    def _judge_by_process(self, line: ParsedLine) -> None:
        """Mark the errors whose process this ordinary line shows to be alive."""
        if phrases.SCRIPT_ENDED.search(line.text):
            return
        for clue in list(self.watched):
            is_known_writer = bool(clue.process) or clue.rank is not None
            same_process = is_known_writer and (line.process, line.rank) == (clue.process, clue.rank)
            if not clue.traceback:
                if not clue.signature and _goes_on_after(clue, line, same_process):
                    self._outlive(clue)
            elif same_process and self._was_only_quoted(clue):
                self._note_handled(clue)
            elif clue.traceback.was_caught and clue.role == "cause" and not clue.handled:
                if same_process or self._was_expected(clue):
                    self._note_handled(clue)

    def _was_expected(self, clue: Clue) -> bool:
        """Return True if a caught exception ended nothing, though the lines since may be another process's."""
        assert clue.traceback
        lines = self.activity_since(clue)
        if clue.traceback.logged_as_error:
            return lines >= SHORT_LIFETIME or not clue.precise
        return not clue.signature and lines >= (SHORT_LIFETIME if clue.traceback.is_shallow else _LONGEST_MESSAGE)

    def _was_only_quoted(self, clue: Clue) -> bool:
        """Return True if a worker has printed on after a whole traceback, as when it runs a model's code in a child."""
        assert clue.traceback
        is_a_workers = "pid=" in clue.process and clue.kind == "python-exception"
        return is_a_workers and (clue.traceback.from_a_snippet or self.activity_since(clue) >= SHORT_LIFETIME)

    def _note_handled(self, clue: Clue) -> None:
        clue.handled = True
        self._remember(clue)
        self.outlive_last_words()  # the logger's own line of error went with it

    def _read_progress(self, text: str, raw: str, loss: float | None) -> tuple[bool, bool]:
        """Return whether the line shows a new step, and whether it reports a loss."""
        before = self._progress.now
        forms = [raw, text] if text != raw and "%|" not in raw else [raw]
        points = list(self._progress.follow(forms))
        stepped = any(point.step != 0 and (not before or point.step != before.step) for point in points)
        if loss is not None and not phrases.AFTERMATH.match(text):
            return stepped, True
        return stepped, any(point.loss is not None for point in points)

    def _note_step(self) -> None:
        self.activity += _ACTIVITY_OF_A_STEP
        self._finished = self._at_last_step()
        self._steps_since_death = self._steps_since_death + 1 if self._launcher.may_restart else 0
        if self._steps_since_death < _STEPS_THAT_SHOW_A_RESTART:
            return
        if self._launcher.gave_up:
            self.trained_after_giving_up = True
            self._launcher.may_restart = False
        else:
            self._launcher.restarted()

    def _at_last_step(self) -> bool:
        now = self._progress.now
        return bool(now and now.total and now.step == now.total and now.loss is not None)

    def _catch_up(self) -> None:
        """Read the progress in the last few lines, so that a bar which is drawn once more does not seem new.

        This is needed because progress is followed only while an error is watched.
        """
        recent = [printable(line) for line in list(self._recent_lines)[-_LINES_TO_CATCH_UP_ON:]]
        before = self._progress.now
        if self._progress.read(recent) != before:
            self._finished = False
        if self._at_last_step() or any(phrases.FINISHED.search(line) for line in recent):
            self._finished = True

    def _only_the_script_went_on(self, clue: Clue, closing_line: str) -> bool:
        """Return True if a line such as "job finished" came too soon after the error for any work to have been done."""
        if clue.doubtful or self.activity_since(clue) > SHORT_LIFETIME or phrases.TRAINER_ENDED.search(closing_line):
            return False
        is_last_words = not clue.signature and not self.activity_since(clue) and not self._progress.now
        could_be_fatal = clue.traceback or is_last_words
        return not clue.catchable or bool(could_be_fatal and phrases.SCRIPT_ENDED.search(closing_line))

    def _outlive(self, clue: Clue) -> None:
        self.unwatch(clue)
        clue.outlived = True
        self._remember(clue)

    def _remember(self, clue: Clue) -> None:
        if len(self._outlived_shapes) < MOST_CLUES:
            self._outlived_shapes.add(_shape(clue))


def _goes_on_after(error: Clue, line: ParsedLine, same_process: bool) -> bool:
    """Return True if this one ordinary line shows that an unknown error ended nothing."""
    begins_work = bool(phrases.BEGINS_WORK.match(line.text))
    if "command not found" in error.line:
        return begins_work
    if phrases.FROM_A_UTILITY.match(error.line):  # under `set -e`, the script would have printed nothing more
        return True
    if not (error.short_lived or error.line.startswith("Error: ")):
        return False
    among_workers = "pid=" in error.process and "pid=" in line.process  # their parent would report a death
    logs_on = error.short_lived and bool(phrases.LOGGED_INFO.search(line.prefix + line.text))
    return same_process or among_workers or begins_work or logs_on


def _shape(clue: Clue) -> str:
    """Return what is the same each time that an error recurs.

    That is an exception's type and innermost frame, since its message may quote the data. Of any other error it is the
    start of the line, without numbers.
    """
    if clue.traceback and clue.traceback.last_frame:
        return clue.line.partition(":")[0] + clue.traceback.last_frame[0]
    return re.sub(r"\d+", "", clue.line[:200])[:60]
