"""Advice for an error with no signature, by its origin: the loader, a remote service, the OS or the job's environment.

Only an error of none of these origins is taken for a fault at the line that raised it.
"""

import re
from collections.abc import Sequence

from orchestrator.failures.tracebacks import Traceback

_LOADER = re.compile(r"\.so(?:\.[\d.]+)?: |loading shared libraries|from shared object|\bdlopen\b|\bELF \w")
# glibc's words, and what to do about each.
_LOADER_ADVICE = (
    (
        r"failed to map|cannot map|cannot (?:change|apply additional) memory protection|cannot create shared object",
        "Either the address space is limited (`ulimit -v`, or a scheduler's memory limit), or the library's folder is "
        "mounted noexec (`findmnt -T PATH`).",
    ),
    (r"static TLS", "Import that library first, or name it in LD_PRELOAD."),
    (r"executable stack", "Upgrade its package, or run `patchelf --clear-execstack` on the file."),
    (
        r"ELF|file too short|cannot read file data",
        "The file is damaged, or was built for another architecture: reinstall its package.",
    ),
    (r"", "Check the file and what it needs with `ldd`, the mount that it is on, and the limits (`ulimit -a`)."),
)

_CLIENTS = (
    "requests|urllib3?|httpx|httpcore|aiohttp|http|botocore|boto3|s3fs|gcsfs|google.api_core|google.auth|azure|grpc"
    "|openai|anthropic|litellm|redis|pymongo|psycopg2?|websockets?|xmlrpc|ssl|pymysql|paramiko|kubernetes|minio|oss2"
    "|fsspec.(?:exceptions|asyn)|wandb|swanlab|mlflow|comet_ml|neptune|clearml"
)
_RAISED_BY_A_CLIENT = re.compile(rf"(?:{_CLIENTS})\.[\w.]+(?::|$)")
_FRAME_OF_A_CLIENT = re.compile(rf"(?:-packages|/lib/python[\d.]+)/(?:{_CLIENTS})/")
_ANSWER = re.compile(
    r"(?i)^[\w.]*(?:HTTP\w*|API\w*|Comm|Rpc|Rest|RateLimit|Authentication|Request|Response|Service)"
    r"(?:Error|Exception)\b"
    r"|https?://\S+ (?:returned|answered|failed|timed out)|HTTPS?ConnectionPool|\brequest.?id\b\W{1,4}\w|\bAWS Error"
    r"|\bupstream (?:connect|request)|\braised \w*(?:API|HTTP|Connect|RateLimit)\w*"
    r"|\bRemoteDisconnected\b|\bendpoint URL\b|\bcurl(?: -|: \(\d| error)"
    r"|\bcurlCode\b|\bin bucket '|^\w+[._]hub\.errors\.(?!\w*Validation)"
    r"|\b(?:Client|Server) Error\b|\bfor url\b|Too Many Requests|Service Unavailable|Bad Gateway|Gateway Time-?out"
    r"|rate.?limit|(?:invalid|incorrect|no) (?:api.?key|user token)|\bon the Hub\b"
    r"|\b40[13]\W{1,3}(?:Unauthorized|Forbidden)"
)
_STATUS = re.compile(
    r"(?i)(?:\bHTTP(?: Error| status)?|\bstatus(?:[ _]code)?|\b(?:error|response) code|returned error|answered"
    r"|['\"]code)"
    r"\W{1,4}([45]\d\d)\b"
)
_REMOTE_ADVICE = (
    (
        r"\b429\b|rate.?limit|too many requests|slow ?down|throttl|quota",
        "It limits the rate of requests, or a quota is used up: send fewer, from one rank, and retry after a pause.",
    ),
    (
        r"\b40[13]\b|unauthori[sz]ed|forbidden|denied|no access|authenticat|credential|api.?key|token\b|permission",
        "It refused the login: check the token or key and its rights, and give it to every node (`secrets`).",
    ),
    (
        r"\b404\b|not ?found|no ?such|n.t exist",
        "It does not have what was asked for: check the name, the address and the rights.",
    ),
    (r"\b5\d\d\b|unavailable|gateway|overloaded", "The server failed: read its log or status page, and retry later."),
    (r"\b4\d\d\b", "It refused the request: its answer says what to change."),
    (r"certificate|\bSSL", "Check the node's certificates, its clock and its proxy."),
    (r"", "Check that the service runs and that this node reaches it (address, DNS, proxy), and retry on failure."),
)
# Python raises these itself, so their words are only the program's own names and data.
_BUG = re.compile(r"(?:Type|Attribute|Name|Key|Index|UnboundLocal)Error")
# These are mistakes of the caller, though a client's frame raised them.
_MISTAKE = re.compile(
    r"(?:Type|Value|Attribute|Name|Key|Index|Assertion|Import)Error|\S*(?:Schema|InvalidURL|Validation)"
)

# An errno as Python, Rust or C passes it on, by its number or its words.
_SYSTEM = re.compile(
    r"\[Errno -?\d+\]|\(os error \d+\)|\bOs \{ code: \d|\berrno ?[=:] ?[1-9]|^(?:BlockingIO|ChildProcess)Error"
    r"|Operation not (?:permitted|supported)|Resource temporarily unavailable|Function not implemented"
    r"|Device or resource busy|(?:Input/output|I/O) error|Cannot allocate memory|Memory allocation (?:still )?failed"
    r"|not allowed to raise maximum limit|current limit exceeds maximum limit|unable to open database file"
    r"|Transport endpoint is not connected|No locks available|Structure needs cleaning"
)
# An errno that says that the program asked for the wrong thing.
_CALLERS_FAULT = re.compile(r"Is a directory|Not a directory|Bad file descriptor|File name too long")
_SYSTEM_ADVICE = (
    (r"temporarily unavailable", "A limit on processes or memory was reached (`ulimit -a`), or a file is locked."),
    (r"allocat", "Memory or address space ran out: check `free` and `ulimit -v`."),
    (
        r"\block|I/O error|Input/output|Transport endpoint|Structure needs",
        "The file system failed or has no locks, as a shared one may: check `dmesg -T`, or use a local disk.",
    ),
    (r"unable to open", "Check that the path's folder exists on this node, and that this user may write there."),
    (r"File too large", "Raise the limit on a file's size (`ulimit -f`), or write to another file system."),
    (r"not permitted", "Check the user's rights, the mount's options and what the container allows."),
    (
        r"not supported|not implemented|cross-device|resource busy",
        "The file system or the mount does not allow that: use a local disk for that path.",
    ),
    (r"Exec format", "The program was built for another architecture, or a script lacks its `#!` line."),
    (r"Argument list too long", "The command line or the environment is over the kernel's limit: shorten it."),
    (
        r"connect|network|address|name or service|name resolution|host",
        "Check the address, DNS and the firewall, and that the other side runs.",
    ),
    (r"", "Check the limits (`ulimit -a`), the mounts and `dmesg -T` on the node."),
)

_ENVIRONMENT = re.compile(r"(?i)\b(?:conda|mamba|lmod|virtualenv)|\bmodule(?:file|\(s\))|/activate\b")
_MISSING_PATH = re.compile(r"(?i)(?=.*(?:^|\W)/\w).*(?:\bmissing\b|no such file|does not exist|not present)")


def advice(message: str, traceback: Traceback | None = None) -> str | None:
    """Return what to do about an error that did not begin in the job's code, or None if it probably did."""
    frames = traceback.last_frame if traceback else []
    if fix := _advice_from_outside(message, frames):
        return fix
    if message.startswith("SystemError: "):  # Python raises it when a C extension breaks its rules
        return "A compiled extension failed. Reinstall it, in a version that fits the installed torch and NumPy."
    if traceback and traceback.in_import:
        return "A package failed as it was imported. Its version may not fit the others (`pip check`), or this machine."
    return None


def _advice_from_outside(message: str, frames: Sequence[str]) -> str | None:
    """Return the advice that the error's words call for. `frames` are the lines of its innermost frame."""
    if _LOADER.search(message):
        return f"The system's loader could not load a library. {_choose(_LOADER_ADVICE, message)}"
    if "getpwuid()" in message:
        return "This user id has no name here, as in a container. Set USER, or mount /etc/passwd."
    if _BUG.match(message):
        return None
    if is_remote(message, frames):
        return f"A request to a remote service failed. {_choose(_REMOTE_ADVICE, message)}"
    if _SYSTEM.search(message) and not _CALLERS_FAULT.search(message):
        return f"The operating system refused a call. {_choose(_SYSTEM_ADVICE, message)}"
    if message.startswith("ImportError: ") and "relative import" not in message:
        return "A package is missing or of the wrong version. Install what the message names, on every node."
    if not frames and _ENVIRONMENT.search(message):
        return "The script could not set up its environment. Check that it exists on this node, under that name."
    if not frames and _MISSING_PATH.search(message):
        return "Check the path. Every node needs it: copy it to each (`sync`), or keep it on shared storage."
    return None


def is_remote(message: str, frames: Sequence[str]) -> bool:
    """Return True if the error is a remote service's answer, or its client's."""
    if _STATUS.search(message) or _ANSWER.search(message):
        return True
    from_a_client = _RAISED_BY_A_CLIENT.match(message) or any(_FRAME_OF_A_CLIENT.search(line) for line in frames)
    return bool(from_a_client) and not _MISTAKE.match(message)


def _choose(table: Sequence[tuple[str, str]], message: str) -> str:
    return next(text for pattern, text in table if re.search(pattern, message, re.IGNORECASE))
