"""Plain log files from any launcher, as evidence: a node for each file, or for each host where one merges several.

A job's stdout and stderr, such as `x.out` and `x.err`, are one node.
"""

import codecs
import gzip
import io
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.failures import collected
from orchestrator.failures.model import Log, NodeEvidence
from orchestrator.text import decode, encoding_of, printable

_HOST = re.compile(
    r"(?:\d{4}-\d\d-\d\d[T ][\d:.]+(?:Z|[+-][\d:]+)? )? *(?:"
    r"([A-Za-z0-9][\w.-]{0,62})(?::| +[|│])"  # `host: ` of pdsh and clush, `3: ` of srun, `host | ` of orch and compose
    r"|\[pod/([\w.-]+)/[\w.-]+\]"  # kubectl
    r"|\(([\w.-]+), rank=\d+, pid=\d+[^)]*\)"  # SkyPilot
    r"|(?:[A-Z][a-z]{2} [ \d]\d [\d:.]{8,15} )?([\w.-]{1,63}) (?:[\w.@-]{1,63}\[\d+\]|kernel):"  # journald, syslog
    r")(?: |$)"
)
_NOT_A_HOST = re.compile(
    r"(?i)info|debug|warn(?:ing)?|wandb|step|loss|epoch|[\w.]*(?:error|exception)|rank\d+|std(?:out|err)|srun|mlx5"
    r"|slurmstepd.*|nohup|bash"
)
_ABOUT_A_HOST = re.compile(r"pdsh@\S+ ([\w.-]+): |(?=srun: error: \S+ tasks? (\d+))|(?=([\w.-]+) exited with code)")
_ABOUT_EVERY_TASK = ("srun: Terminating", "srun: Job step aborted")
_DUMP = re.compile(r"(?:Current thread|Thread) 0x|Timeout \(\d|\s+File \"|\s*$")
_BINARY = re.compile(r"[\x01-\x06\x10-\x19]")
_STACK_KEYS = ("exc_info", "exception", "stack_trace", "traceback")
_TEXT_KEYS = ("log", "text", "message", "MESSAGE", "textPayload")
_HAS_TEXT_KEY = re.compile(f'"(?:{"|".join(_TEXT_KEYS)})" ?:'.encode())
# The word in a file's name that tells stdout from stderr: x.out, x_stderr.log, stdout.txt, or PBS's x.o123 and x.OU.
_STREAM = re.compile(
    r"(?:^|[._-])(?:std)?(out|err)(?:put|or)?(?=(?:\.\d+)?(?:\.(?:log|txt))?(?:\.gz)?$)|\.([oe])(?=\d+$)"
    r"|\.(OU|ER)$"
)
# That word may also start the name, as in error_7.txt, or be the folder's.
_STREAM_FIRST = re.compile(r"^(?:std)?(out|err)(?:put|or)?[_-](?=\w)")
_FOLDER_OF_A_STREAM = re.compile(r"(?:std)?(out|err)(?:put|or)?s?")
_NAME_OF_A_JOB = re.compile(r"(?:task|slurm|job)[\d_-]")
_NAMES_OF_LOGS = ("*.log", "*.out", "*.err", "stdout", "stderr")
_BLOCK_BYTES = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_HEAD_LINES = 200  # the lines from which a file's format is judged
_LINES_IN_MEMORY = 20_000
_MOST_HOSTS = 4096


def evidence_from_files(paths: Iterable[str | os.PathLike[str]]) -> list[NodeEvidence]:
    """Return the evidence in these files and folders. A log's lines are read only when they are explained."""
    places = [Path(path) for path in paths]
    if len(places) == 1 and collected.is_collection(places[0]):
        return collected.with_outcomes(evidence_from_files([places[0] / "nodes"]), folder=places[0])
    files = [file for place in places for file in _files(place)]
    stderr_of = _pairs(files)
    stderr_files = set(stderr_of.values())
    files = [file for file in files if file not in stderr_files]
    names = _names([_without_stream(file) if file in stderr_of else file for file in files])
    evidence = []
    for file, name in zip(files, names, strict=True):
        nodes = _evidence(file, name)
        if file in stderr_of:
            nodes = _joined(nodes, _evidence(stderr_of[file], name))
        evidence += nodes
    return evidence


def _pairs(files: Sequence[Path]) -> dict[Path, Path]:
    """Return the stderr file of each stdout file that has one."""
    stdout: dict[Path, Path] = {}
    stderr: dict[Path, Path] = {}
    for file in files:
        in_name = _STREAM.search(file.name) or _STREAM_FIRST.match(file.name)
        if stream := in_name or _FOLDER_OF_A_STREAM.fullmatch(file.parent.name):
            is_stdout = next(filter(None, stream.groups())).lower().startswith("o")
            (stdout if is_stdout else stderr)[_without_stream(file)] = file
    for file in files:
        if file.suffix == ".log" and not _STREAM.search(file.name):  # x.log beside x.err
            stdout.setdefault(file.with_suffix(""), file)
    return {file: stderr[stem] for stem, file in stdout.items() if stem in stderr}


def _without_stream(file: Path) -> Path:
    """Return the path that a job's two files share. For `gpu01/stdout.log` it is `gpu01/gpu01.log`."""
    if _FOLDER_OF_A_STREAM.fullmatch(file.parent.name):
        file = file.parent.with_name(file.name)
    name = _STREAM.sub(lambda stream: "." if stream[2] else "", file.name, count=1).removesuffix(".gz")
    name = _STREAM_FIRST.sub("", name)
    if not name or name.startswith("."):
        name = file.absolute().parent.name + name
    return file.with_name(name or file.name)


def _joined(from_stdout: list[NodeEvidence], from_stderr: list[NodeEvidence]) -> list[NodeEvidence]:
    """Return one node for each name, with both of its streams."""
    nodes = {node.name: node for node in from_stdout}
    for node in from_stderr:
        if node.name in nodes:
            nodes[node.name] = replace(nodes[node.name], stderr=node.lines, stacks=node.stacks)
        else:
            nodes[node.name] = node
    return list(nodes.values())


def _files(path: Path) -> list[Path]:
    """Return a file itself; or the files in a folder; or, if it has none, the logs below it."""
    if not path.exists():
        raise InputError(f"{path}: no such file", "Give one log file for each node.")
    if not path.is_dir():
        return [path]
    files = _visible(path.iterdir())
    if not files:
        files = _visible(file for name in _NAMES_OF_LOGS for file in path.rglob(name))
    if not files:
        raise InputError(f"{path}: this folder holds no files", "Give one log file for each node.")
    return files


def _visible(paths: Iterable[Path]) -> list[Path]:
    return sorted((path for path in paths if path.is_file() and path.name[0] != "."), key=_natural_order)


def _natural_order(path: Path | str) -> str:
    """Return a sort key that puts gpu2 before gpu10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(path))


def _names(files: Sequence[Path]) -> list[str]:
    """Return a node name for each file: its own name, its folder's or its path, whichever tells all apart."""
    stems = [re.sub(r"(?:\.(?:log|txt|out|err))?(?:\.gz)?$", "", file.name) or file.name for file in files]
    for names in (stems, [file.parent.name for file in files]):
        if len(set(names)) == len(files) and all(names):
            return names
    return [str(file) for file in files]


def _evidence(path: Path, name: str) -> list[NodeEvidence]:
    """Return the nodes that one file tells of."""
    names_a_job = bool(_NAME_OF_A_JOB.match(name) or _STREAM.search(path.name))
    if not path.is_file():  # a pipe can be read only once
        with path.open("rb") as pipe, tempfile.NamedTemporaryFile(dir=_scratch().name, delete=False) as copy:
            shutil.copyfileobj(pipe, copy)
        path = Path(copy.name)
    head = [line for line in islice(_lines(path), _HEAD_LINES) if line.strip()]
    if sum(1 for line in head if _BINARY.search(line)) > len(head) / 4:
        raise InputError(f"{path}: this is not a text file", "Give one plain log file for each node.")
    if _is_stack_dump(head):
        rank = re.search(r"rank[_-]?(\d{1,7})", name)
        dump = {"rank": int(rank[1]) if rank else None, "text": "\n".join(islice(_lines(path), _LINES_IN_MEMORY))}
        return [NodeEvidence(name, stacks=[dump])]
    if _merges_hosts(head):
        return _split_by_host(path)
    return [NodeEvidence(name, lines=_untimed(path), prefers_host_name=names_a_job)]


def _is_stack_dump(head: list[str]) -> bool:
    """Return True if a file holds only faulthandler's dumps. Such files are compared as a hang."""
    return "(most recent call first)" in "".join(head[:2]) and all(_DUMP.match(line) for line in head)


def _merges_hosts(head: list[str]) -> bool:
    """Return True if enough of a file's first lines start with a host's name."""
    hosts = [host for host, _ in map(_host, head) if host]
    numbered = [host for host in hosts if re.search(r"\d", host)]
    if len(hosts) > max(1, 0.8 * len(head)) and (numbered or len(set(hosts)) < len(hosts)):  # not just `Key: value`
        return True
    # A launcher's own lines may be most of a short log, so fewer will do if they name several numbered hosts.
    return len(set(numbered)) > 1 and len(numbered) > 0.4 * len(head)


def _host(line: str) -> tuple[str, str]:
    """Return the host that the line's prefix names, or "", and the rest of the line."""
    found = _ABOUT_A_HOST.match(line) or _HOST.match(line)
    if not found:
        return "", line
    host = next(group for group in found.groups() if group)
    if _NOT_A_HOST.fullmatch(host):
        return "", line
    return host, line[found.end() :]


def _split_by_host(path: Path) -> list[NodeEvidence]:
    """Split a merged log into a temporary file for each host, since it may not fit in memory."""
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    files: dict[str, Path] = {}
    host = ""  # a line with no prefix belongs to the host before it
    hosts_by_prefix: dict[str, str] = {}
    width = 0  # of the latest prefix
    for batch in map(_as_lines, _blocks(path)):
        parts: dict[str, list[str]] = {}
        for line in batch:
            if (prefix := line[:width]) in hosts_by_prefix:  # many times quicker than the patterns
                host = hosts_by_prefix[prefix]
                parts.setdefault(host, []).append(line[width:])
                continue
            if line.startswith(_ABOUT_EVERY_TASK):
                for name in files:
                    parts.setdefault(name, []).append(line)
                continue
            named, rest = _host(line)
            if named in files or (named and len(files) < _MOST_HOSTS and not line.startswith("srun: ")):
                host = named
                prefix = line[: len(line) - len(rest)]
                if prefix.endswith(" ") and len(hosts_by_prefix) < _MOST_HOSTS:
                    hosts_by_prefix[prefix] = host
                width = len(prefix)
                line = rest
                files.setdefault(host, folder / str(len(files)))
            if host:
                parts.setdefault(host, []).append(line)
        for name, part in parts.items():
            with files[name].open("a", encoding="utf-8") as file:
                file.write("\n".join(part) + "\n")
    names = sorted(files, key=_natural_order)
    return [NodeEvidence(f"task {name}" if name.isdigit() else name, lines=_untimed(files[name])) for name in names]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder that is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="orch-why-")


def _untimed(path: Path) -> Log:
    return ((None, block) for block in _blocks(path))


def _lines(path: Path) -> Iterator[str]:
    for block in _blocks(path):
        yield from _as_lines(block)


def _as_lines(block: bytes) -> list[str]:
    text = decode(block).replace("\r", "\n")
    return (printable(text) if "\x1b" in text else text).split("\n")


def _blocks(path: Path) -> Iterator[bytes]:
    """Yield a file's lines in blocks of UTF-8, less the last newline, whether it is gzip, UTF-16 or JSON lines."""
    begun = b""
    for data in _contents(path):
        data = begun + data
        end = data.rfind(b"\n")
        if end < 0 and len(data) > _BLOCK_BYTES:  # a progress bar, or a line that is too long to keep whole
            end = data.rfind(b"\r")
            if end < 0:
                end = len(data)
        begun = data[end + 1 :]
        if end >= 0:
            yield _plain(data[:end])
    if begun:
        yield _plain(begun)


def _plain(block: bytes) -> bytes:
    """Return lines without what editors and log collectors do to them. A search for one byte costs next to nothing."""
    if block.endswith(b"\r"):  # Windows, or a terminal
        block = block[:-1].replace(b"\r\n", b"\n")
    if b"\xa0" in block:
        block = block.replace("\xa0".encode(), b" ")
    if b"\xef" in block:
        block = block.replace(codecs.BOM_UTF8, b"")
    if b"\0" in block:
        block = b"\n".join(line.lstrip(b"\0") for line in block.split(b"\n"))
    if b'"' in block and _HAS_TEXT_KEY.search(block):
        records = (_from_json(line) if line.startswith('{"') else [line] for line in decode(block).split("\n"))
        block = "\n".join(line for record in records for line in record).encode(errors="backslashreplace")
    return block


def _contents(path: Path) -> Iterator[bytes]:
    """Yield a file's text in pieces of UTF-8."""
    try:
        with path.open("rb") as raw:
            stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw
            _skip_hole(stream)
            encoding = encoding_of(stream.peek(4))
            if encoding.startswith("utf-8"):
                while data := stream.read(_BLOCK_BYTES):
                    yield data
            else:
                wide = io.TextIOWrapper(stream, encoding, errors="backslashreplace")
                while text := wide.read(_BLOCK_BYTES):
                    yield text.encode(errors="backslashreplace")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {reason}", "Give one plain log file for each node.") from None


def _skip_hole(stream: gzip.GzipFile | io.BufferedReader) -> None:
    """Read past the NUL bytes at the start of a log that was truncated while it was open."""
    if not stream.peek(3).startswith(b"\0\0\0"):
        return
    while (ahead := stream.peek(1)).startswith(b"\0"):
        stream.read(len(ahead) - len(ahead.lstrip(b"\0")))


def _from_json(line: str) -> list[str]:
    """The lines in a record of Docker's log files, of a collector, or of `orch logs --json`."""
    try:
        record = json.loads(line)
        text = next(record[key] for key in _TEXT_KEYS if key in record)
        text = "\n".join([text, *(record[key] for key in _STACK_KEYS if isinstance(record.get(key), str))])
        return [f"{record['node']} | {each}" if "node" in record else each for each in text.splitlines()]
    except (ValueError, StopIteration, TypeError, RecursionError):
        return [line]
