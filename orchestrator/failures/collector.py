"""Keeps one log's clues, less the repeats, the links of an exception chain, and what a later exception replaces."""

import re

from orchestrator.failures.clues import MOST_CLUES, SHORT_LIFETIME, Clue
from orchestrator.failures.launchers import LauncherLog
from orchestrator.failures.survival import Survival

_LOST_CONTACT = re.compile("Connection|Timeout|Broken ?[Pp]ipe|socket")


class Collector:
    """The clues of one log, oldest first."""

    def __init__(self, launcher: LauncherLog, survival: Survival) -> None:
        self.clues: list[Clue] = []
        self._launcher = launcher
        self._survival = survival

    def add(self, clue: Clue) -> None:
        """Keep a clue and watch it, unless it repeats one that is still watched."""
        if self._survival.trained_after_giving_up and clue.role == "cause" and not clue.doubtful:
            self.begin_new_attempt()
        clue.infer_rank()
        if clue.role == "wrapper" and not clue.doubtful:
            self._confirm_last_exception()

        twin = next((each for each in self.clues if _likeness(each) == _likeness(clue)), None)
        if twin:
            is_repeat = not clue.traceback or twin.line == clue.line or clue.role != "cause"
            if is_repeat and not twin.outlived:
                twin.seen_at = self._survival.activity
                return
            if twin.outlived or twin.doubtful or twin.handled:
                self.clues.remove(twin)
        self.clues = [*self.clues[-MOST_CLUES:], clue]
        self._survival.watch(clue)

    def add_exception(self, clue: Clue) -> None:
        """Keep an exception, unless the one that it was chained to says more."""
        assert clue.traceback
        earlier = self._chained_to(clue)
        if earlier:
            if clue.role == "echo" and not earlier.signature:
                self.clues.remove(earlier)  # it was being handled when the job was told to stop
                return
            if _says_more(earlier, clue):
                earlier.led_to = clue.line if clue.line != earlier.line else ""
                if clue.uncaught:
                    earlier.doubtful = False
                    earlier.confirmed = True
                return
            clue.doubtful = earlier.doubtful and not clue.uncaught
            self.clues.remove(earlier)

        if clue.role == "echo" or (clue.traceback.clean_up and not clue.precise):
            return
        if not clue.doubtful and clue.role != "wrapper":
            self._supersede_earlier_exceptions(clue)
        self.add(clue)

    def begin_new_attempt(self) -> None:
        """Forget a torchrun attempt that a later one in the same file has followed.

        Steps after a failure may be another node's, so they count as a new attempt only with an end of their own.
        """
        self._launcher.restarted()
        self.clues = [clue for clue in self.clues if not clue.outlived]
        self._survival.trained_after_giving_up = False

    def _confirm_last_exception(self) -> None:
        """Mark the last exception as fatal after all, because a parent process reports a failure."""
        for clue in reversed(self.clues):
            if clue.traceback and not clue.outlived:
                clue.doubtful = False
                clue.confirmed = True
                return

    def _chained_to(self, clue: Clue) -> Clue | None:
        """Return the exception that this one was raised from, if there is one and it still counts."""
        assert clue.traceback
        if not (clue.traceback.chained or clue.traceback.original):
            return None
        for earlier in reversed(self.clues):
            if not earlier.traceback or earlier.process != clue.process:
                continue
            # A logger may have put the rank before the chain's first line alone.
            if earlier.rank == clue.rank or (clue.rank is None and earlier.traceback.rank is not None):
                return None if earlier.outlived else earlier
        return None

    def _supersede_earlier_exceptions(self, clue: Clue) -> None:
        """Drop or doubt a process's earlier exceptions, because a process dies of its last one.

        Lines without a rank may come from several processes, so some of those are only doubted.
        """
        for earlier in list(self.clues):
            if not earlier.traceback or earlier.rank not in (clue.rank, None) or earlier.process != clue.process:
                continue
            if clue.host and earlier.confirmed and earlier.precise and not clue.signature:
                continue  # Ray passes on the error of a task that missed the worker which died of the earlier one
            optional = earlier.may_be_optional
            longest_gap = 0 if optional else SHORT_LIFETIME
            just_before = self._survival.activity_since(earlier) <= longest_gap and not earlier.doubtful
            just_before = just_before and not earlier.handled
            was_fatal = earlier.uncaught and not optional
            both_are_causes = clue.role == "cause" and earlier.role == "cause"

            if just_before and both_are_causes and (was_fatal or (earlier.precise and not clue.signature)):
                # The earlier one ended a process, and the new one follows from that.
                if earlier.precise or not clue.precise:
                    clue.doubtful = True
            elif earlier.rank == clue.rank and (clue.rank is not None or both_are_causes):
                if not just_before or clue.role == "cause":
                    self.clues.remove(earlier)
            elif earlier.role == "cause" and not (just_before and earlier.precise and was_fatal):
                earlier.doubtful = True


def _likeness(clue: Clue) -> tuple[object, ...]:
    """Return a key that is equal for clues that may be repeats of each other."""
    return clue.signature, clue.rank, bool(clue.traceback), clue.doubtful, clue.handled


def _says_more(first: Clue, second: Clue) -> bool:
    """Return True if the first of two chained exceptions explains more than the second.

    The first is usually the root, unless the code expected it and caught it within a call or two.
    """
    assert first.traceback and second.traceback
    if first.signature and second.signature and first.role == "wrapper" and second.role == "wrapper":
        # A wrapper with a sentence of its own tells who died; one that only quotes its line does not.
        return second.signature.quotes_line or not first.signature.quotes_line
    if second.role == "wrapper" or first.precise:
        return True
    if first.role == "wrapper" or second.precise or second.traceback.original:
        return False
    if first.role != "cause":
        return second.role != "symptom" or first.role == "symptom"
    if second.role != "cause":
        return not _LOST_CONTACT.search(first.line)
    return bool(first.signature) or not first.traceback.is_shallow
