"""A log line that could explain a failure, with what is known about it."""

from dataclasses import dataclass, field

from orchestrator.failures.missing_ranks import OWN_RANK
from orchestrator.failures.signatures.model import Role, Signature
from orchestrator.failures.tracebacks import Traceback

MOST_CLUES = 256
# How much activity after an error shows that the process lived through it. An ordinary line counts as 1.
LONG_LIFETIME = 60
SHORT_LIFETIME = 3  # for a line that matters only if the log ends with it


@dataclass(eq=False)
class Clue:
    """An error line. Later lines of the log may change what is known about it."""

    signature: Signature | None  # None for an error that orch does not know
    line: str
    time: float | None
    rank: int | None
    context: list[str] = field(default_factory=list)  # the frames to show above the line
    traceback: Traceback | None = None  # set if the line is an exception
    process: str = ""
    host: str = ""  # set if the line or its prefix names one
    below: list[str] = field(default_factory=list)  # the lines after an exception's first, which may be its message
    led_to: str = ""  # the last exception of its chain
    library_error: str = ""  # the collective library's "Last error", or else its last warning
    doubtful: bool = False  # the process probably handled it
    handled: bool = False  # it was caught and its process went on, so it counts only if something died
    confirmed: bool = False  # a parent process has since reported a failure
    outlived: bool = False  # the job went on after it
    late: bool = False  # it came after the training had finished, or the launcher had been told to stop
    before_any_death: bool = False  # no launcher had yet reported one
    number: int = 0  # its place among the lines that were read
    seen_at: int = 0  # `Survival.activity` when it was last printed
    lifetime: int = LONG_LIFETIME

    @property
    def role(self) -> Role:
        return self.signature.role if self.signature else "cause"

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else "python-exception"

    @property
    def message(self) -> str:
        """The line with those below it."""
        return "\n".join([self.line, *self.below])

    @property
    def precise(self) -> bool:
        """True for a cause that orch can name more exactly than "an exception" or "a GPU error"."""
        return self.role == "cause" and self.kind not in ("python-exception", "gpu-error")

    @property
    def short_lived(self) -> bool:
        """True for an error that counts only if the log ends with it."""
        return self.lifetime <= SHORT_LIFETIME

    @property
    def uncaught(self) -> bool:
        """True for an exception that reached the top of its stack."""
        return self.traceback is not None and self.traceback.uncaught

    @property
    def relayed(self) -> bool:
        """True for an exception that one rank passed on to the others."""
        return self.traceback is not None and self.traceback.rank is not None

    @property
    def may_be_optional(self) -> bool:
        """True for a failed import. Libraries often print one, and do without."""
        return self.line.startswith(("ImportError", "ModuleNotFoundError"))

    @property
    def catchable(self) -> bool:
        """True if a single training step after this error shows that the process went on."""
        if self.traceback:
            return self.role == "cause" and not self.uncaught
        if not self.signature or self.role == "wrapper":
            return True
        return self.role == "cause" and self.kind != "link-down" and "NCCL WARN" in self.line

    def infer_rank(self) -> None:
        """Take the rank from the message itself, if the line's prefix gave none."""
        if self.rank is None and (named := OWN_RANK.search(self.line)):
            self.rank = int(named[1])
