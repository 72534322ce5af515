"""Python's tracebacks, put together from the interleaved lines of several processes."""

import re
from collections import deque
from dataclasses import dataclass, field

from orchestrator.failures.prefixes import TRACEBACK, ParsedLine

FRAME = re.compile(r'\s*File "(?P<path>.+)", line \d+(?:, in (?P<function>\S+))?')
_RICH_FRAME = re.compile(r"│ (?P<path>/\S+):\d+ in (?P<function>\S+)")
_LIBRARY = re.compile(r"-packages/|/lib/python\d|^<")
_EXCEPTION = re.compile(r"(?:\w+\.)*(?:[A-Z_]\w*)?(?:Error|Exception|Interrupt)(?:: (?!\d+\.\d+$)|:?$)")
_ANY_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*_?[A-Z]\w*(?:: |:?$)|(?:\w+\.)+\w*(?:error|timeout): ")
_RAY_TASK = re.compile(r"ray::\S+\(\)\S* \(pid=\d+, ip=([\d.]+)")  # frames follow, with no heading
_RELAYED = re.compile(r"\(RANK (\d{1,7})\)$")  # torch's checkpoints pass one rank's error to all
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_CLEAN_UP = re.compile(r"Exception ignored|--- Logging error ---|Error in atexit")
_CLEAN_UP_FUNCTIONS = ("__del__", "_run_finalizers", "_exitfunc")
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap")
# A handler in one of these surrounds the whole program, which therefore ends after it.
_ENTRY_POINT = re.compile(r"_*(?:\w+_)?main(?:_\w+)?|_wrap|run_\w*(?:process|engine|core|server|worker)\w*")
_SNIPPET = re.compile(r'\s*File "(?:<string>|<stdin>|/tmp/tmp[^"]*)", line \d+, in <module>')
_DEPTH_OF_AN_EXPECTED_ERROR = 2
_MOST_UNFINISHED = 256
_LONGEST_GAP = 256  # other lines, after which an unfinished traceback was cut short

_Writer = tuple[int | None, str]  # rank and process


@dataclass
class Traceback:
    """What is kept of one traceback. A frame is its `File` line and, if printed, its line of source."""

    own_frame: list[str] = field(default_factory=list)  # the innermost frame outside the libraries
    last_frame: list[str] = field(default_factory=list)
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=24))  # the last lines, for `Signature.within`
    depth: int = 0
    host: str = ""
    rank: int | None = None  # set if only its heading gives the rank
    uncaught: bool = False  # it reaches the top of the stack
    from_entry_point: bool = False  # it reaches the top of the stack, or a function such as `main`
    logged_as_error: bool = False  # a logger printed it at the level of an error
    clean_up: bool = False  # in a destructor or its like, which ends no process
    survivable: bool = False  # in a thread or a request, or logged as a warning
    chained: bool = False  # raised while the one before was handled
    original: bool = False  # the one before passed it on from another process
    in_import: bool = False  # raised while the user's code imported a library
    expects_frames: bool = False

    @property
    def shown(self) -> list[str]:
        """The lines to give as evidence: the user's own frame, and the innermost one."""
        if self.own_frame is self.last_frame:
            return self.own_frame
        return self.own_frame + self.last_frame

    @property
    def was_caught(self) -> bool:
        """True if its own process caught it below any entry point. Ray prints other processes' with their host."""
        return self.depth > 0 and not (self.from_entry_point or self.host or self.original)

    @property
    def is_shallow(self) -> bool:
        """True if it went through so few calls that whoever caught it had expected it."""
        return self.depth <= _DEPTH_OF_AN_EXPECTED_ERROR

    @property
    def from_a_snippet(self) -> bool:
        """True if it was raised by code that has no file of its own, such as a model's answer in a sandbox."""
        return bool(self.last_frame and _SNIPPET.match(self.last_frame[0]))

    def add_frame(self, text: str, path: str, function: str | None) -> None:
        if not self.depth:
            self.uncaught = function in _OUTERMOST
            self.from_entry_point = self.uncaught or bool(_ENTRY_POINT.fullmatch(function or ""))
            if function in _CLEAN_UP_FUNCTIONS or "resource_tracker" in path:
                self.clean_up = True
        self.depth += 1
        self.expects_frames = True
        self.frames.append(text)
        self.last_frame = [text.strip("│").rstrip()]
        if not _LIBRARY.search(path):
            self.own_frame = self.last_frame
            self.in_import = False
        elif function == "<module>" and self.own_frame and "-packages/" in path:
            self.in_import = True

    def add_source(self, text: str) -> None:
        """Keep the line of source under a frame. Rich prints several, and marks the right one with an arrow."""
        if len(self.last_frame) == 1 and (text[0].isspace() or "❱" in text):
            self.last_frame.append(text.strip("│").rstrip())
            self.frames.append(text)


class Tracebacks:
    """Follows the tracebacks of one log, one at a time for each process."""

    def __init__(self) -> None:
        self.unfinished: dict[_Writer, Traceback] = {}
        self._other_lines = 0

    def ends_clean_up(self, line: ParsedLine) -> bool:
        """Return True if the line is the exception of a destructor or its like."""
        traceback = self.unfinished.get((line.rank, line.process))
        return bool(traceback and traceback.clean_up and _EXCEPTION.match(line.text))

    def read(self, line: ParsedLine) -> Traceback | bool:
        """Return the traceback that this line ends, or else whether the line is part of one."""
        result = self._read(line)
        self._other_lines = 0 if result else self._other_lines + 1
        if self._other_lines > _LONGEST_GAP:
            self.unfinished.clear()
        return result

    def _read(self, line: ParsedLine) -> Traceback | bool:
        writer = (line.rank, line.process)
        text = line.text
        if self._read_heading(writer, text):
            return True
        traceback = self.unfinished.get(writer) or self._continued_without_prefix(line)
        if not traceback:
            # A bare "Error:" is a program's own message, and may only report that its child failed.
            return Traceback() if _EXCEPTION.match(text) and not text.startswith("Error") else False
        if frame := FRAME.match(text) or _RICH_FRAME.match(text):
            traceback.add_frame(text, frame["path"], frame["function"])
            return True
        if traceback.expects_frames and (text[:1].isspace() or text[:1] in ("│", "╰")):
            traceback.add_source(text)
            return True
        if _EXCEPTION.match(text) or (traceback.last_frame and _ANY_EXCEPTION.match(text)):
            return self.unfinished.pop(writer)
        if text and not traceback.expects_frames:
            del self.unfinished[writer]
        return False

    def _continued_without_prefix(self, line: ParsedLine) -> Traceback | None:
        """Return the traceback whose first frame this is, where a logger put the rank before its heading alone."""
        if not self.unfinished or line.rank is not None:
            return None
        (rank, process), traceback = next(reversed(self.unfinished.items()))
        if process != line.process or traceback.depth or not traceback.expects_frames or not FRAME.match(line.text):
            return None
        self.unfinished[None, process] = self.unfinished.pop((rank, process))
        if traceback.rank is None:
            traceback.rank = rank
        return traceback

    def _read_heading(self, writer: _Writer, text: str) -> bool:
        """Start a traceback if the line opens or announces one, and return whether it does."""
        ray_task = _RAY_TASK.search(text) if "ray::" in text else None
        frames_follow = TRACEBACK in text or bool(ray_task)
        chained = text.startswith(_CHAINED)
        clean_up = bool(_CLEAN_UP.match(text))
        in_thread = text.startswith(("Exception in thread", "future: <Task finished")) or text.endswith(
            "Exception in ASGI application"
        )
        if not (frames_follow or chained or clean_up or in_thread):
            return False

        if len(self.unfinished) >= _MOST_UNFINISHED:
            self.unfinished.clear()
        traceback = self.unfinished.setdefault(writer, Traceback())
        traceback.chained |= chained
        traceback.original |= text.startswith("Original ")
        traceback.clean_up |= clean_up
        traceback.survivable |= in_thread
        traceback.expects_frames = frames_follow
        traceback.depth = 0
        if relayed := _RELAYED.search(text):
            traceback.rank = int(relayed[1])
        if ray_task:
            traceback.host = ray_task[1]
        return True
