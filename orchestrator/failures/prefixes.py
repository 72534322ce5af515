"""Takes off what launchers, log collectors and loggers put before a line, and keeps what it says of the writer."""

import re
from typing import NamedTuple

TRACEBACK = "Traceback (most recent call last)"
# The known prefixes, which nest in any order.
# None takes more than one space after it, since a traceback is read by its indentation.
_PIECE = re.compile(
    r"\[rank(?P<rank>\d{1,7})\]: ?"
    r"|\[(?:[^\[\],]+,)?(?:mpirank:)?(?P<mpi>\d{1,7})(?:,[\w.-]+)?\] ?<std(?:out|err)>:"
    r"|[\w-]+\.[\w.-]+\.[a-z]+ \d{1,7}: "  # Cray's mpiexec --label
    r"|\[default(?P<local>\d{1,5})\]:"  # torchrun --tee
    r"|\((?P<process>(?:[^()]{0,80} )?pid=\d+[^()]{0,80}|raylet[^()]{0,40})\) ?"  # Ray, vLLM and SkyPilot
    r"|\[[\d :.-]{8,26} (?:TP(?P<tensor>\d{1,5})|DP\d+ TP\d+)(?: EP\d+)?\] ?"  # SGLang
    r"|\[[\d :,-]{19,26} [DIWECF] \d+ \d+\] "  # Ray's core
    r"|\[?\d\d:\d\d:\d\d(?:[.,]\d+)?\]? "
    r"|\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?:?"
    r"(?: std(?:out|err) [FP])?(?:[ \t]|$)"
    r"|(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) \d\d-\d\d [\d:.]+ \[?[\w./-]+:\d+\] ?"  # vLLM's logger
    r"|\[pod/[\w./-]+\] ?|std(?:out|err): "
    r"|(?:#033)?\[[\d;]{1,8}m"  # a colour that lost its escape
    r"|(?:  )+[|+] "  # inside an ExceptionGroup
)
_WORKER_RANK = re.compile(r"(?:VllmWorker (?:rank=|TP)|Worker_TP|RayTrainWorker rank=)(\d{1,7})(?:_EP\d+)? ")
_ADDRESS = re.compile(r"\bip=([\d.]+)")
_RANK_WORD = re.compile(r"(?i)\brank[ _:=]{0,2}(\d{1,7})\b")
_REPEATED = re.compile(r"(?:\[32m)? \[repeated \d+x across cluster\].*")
_VARYING = re.compile(r"[^\W_]*\d[^\W_]*")
# Lines of NCCL and RCCL whose start is fixed, so that whatever stands before it is a prefix.
_LIBRARY_LINE = re.compile(
    r"(?P<prefix>[\[(<].{1,80}?[\])>]:? ?|[\w.|/-]{0,30}\d ?(?:[:|]|[=>-]?>) )"
    r"(?:Last error:$|nccl[A-Z]\w+: |[\w.-]+:\d+:\d+ \[\d+\] )"
    r"|(?!.*Error)(?P<any_prefix>.{1,80}[^\w\s.] ?)Last error:$"
)
_LONGEST_PREFIX = 200
_MOST_SHAPES = 8


class ParsedLine(NamedTuple):
    """A log line without its prefix, and what the prefix says of the writer."""

    text: str
    prefix: str = ""
    rank: int | None = None
    process: str = ""  # whatever tells the processes of one log apart, such as Ray's `(Actor pid=7)`
    host: str = ""


class Prefixes:
    """Splits the lines of one log. A prefix that is not known is learnt from a traceback or NCCL's line."""

    def __init__(self, first_rank: int | None) -> None:
        self._first_rank = first_rank
        self._learnt: dict[str, re.Pattern[str]] = {}  # oldest first

    def split(self, line: str) -> ParsedLine:
        if "[repeated " in line:
            line = _REPEATED.sub("", line)
        line = line.rstrip()
        fields: dict[str, str] = {}
        end = _skip_known(line, 0, fields)
        if line.endswith(TRACEBACK + ":"):
            self._learn(line[end:].removesuffix(TRACEBACK + ":"))
        elif library_line := _LIBRARY_LINE.match(line, end):
            self._learn(library_line["prefix"] or library_line["any_prefix"])

        # The added space lets a prefix match on an empty line, which has lost its own to `rstrip`.
        matches = (shape.match(line + " ", end) for shape in self._learnt.values())
        if learnt := max(filter(None, matches), key=re.Match.end, default=None):
            if named := _RANK_WORD.search(learnt[0]):
                fields["learnt_rank"] = named[1]
            end = _skip_known(line, min(learnt.end(), len(line)), fields)

        address = _ADDRESS.search(fields.get("process", ""))
        return ParsedLine(
            text=line[end:],
            prefix=line[:end],
            rank=self._rank(fields),
            process=fields.get("process") or fields.get("local", ""),
            host=address[1] if address else "",
        )

    def _rank(self, fields: dict[str, str]) -> int | None:
        for name in ("rank", "mpi", "tensor", "learnt_rank"):
            if name in fields:
                return int(fields[name])
        if worker := _WORKER_RANK.match(fields.get("process", "")):
            return int(worker[1])
        if "local" in fields and self._first_rank is not None:
            return self._first_rank + int(fields["local"])
        return None

    def _learn(self, prefix: str) -> None:
        """Remember a prefix, up to any known one inside it. Its words with digits may vary from line to line."""
        if inner := re.search(r"\[rank\d+\]:|\[default\d+\]:", prefix):
            prefix = prefix[: inner.start()]
        if not prefix.strip() or len(prefix) >= _LONGEST_PREFIX or prefix in ("Original ", "Exception Group "):
            return
        shape = " *" + r"[^\W_]+".join(map(re.escape, _VARYING.split(prefix.lstrip())))
        self._learnt.pop(shape, None)
        self._learnt[shape] = re.compile(shape)
        if len(self._learnt) > _MOST_SHAPES:
            del self._learnt[next(iter(self._learnt))]


def _skip_known(line: str, start: int, fields: dict[str, str]) -> int:
    """Return where the known prefixes from `start` end, and add their named groups to `fields`."""
    end = start
    while piece := _PIECE.match(line, end):
        end = piece.end()
        if piece.lastgroup:
            fields[piece.lastgroup] = piece[piece.lastgroup]
    return end
