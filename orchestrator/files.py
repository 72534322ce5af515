"""Where orch keeps things on the controller, and how it writes them: private, atomic and versioned."""

import errno
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, OrchError

FORMAT = 1
_WRONG_PLACE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EACCES, errno.EPERM, errno.EROFS)


class Damaged(OrchError):
    """A stored record cannot be read."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path}: this record is damaged", "Restore the file, or delete its folder.")


def home() -> Path:
    """Return the folder in which orch keeps its records on this machine."""
    place = os.path.expanduser(os.environ.get("ORCH_HOME") or "~/.local/state/orch")
    return _as_path(place).absolute()


@lru_cache(maxsize=1)  # each of thousands of runs asks for the home
def _as_path(place: str) -> Path:
    return Path(place).expanduser()


def shipped(folder: str) -> Path:
    """Return the folder of shipped `inventories`, `templates` or `playbooks`.

    It is inside the package when orch is installed, and beside the package in a checkout.
    """
    package = Path(__file__).parent
    installed = package / "shipped" / folder
    return installed if installed.is_dir() else package.parent / folder


def make_private_dir(path: Path) -> Path:
    """Make a folder and any missing parents, each for this user alone."""
    if not path.is_dir():
        make_private_dir(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


@contextmanager
def chosen_by(setting: str) -> Iterator[None]:
    """Turn a failure to write in the block into an InputError that names `setting`, a flag or a variable."""
    try:
        yield
    except OSError as error:
        if error.errno not in _WRONG_PLACE or not error.filename:
            raise
        fix = f"Give {setting} a place that you may write in."
        raise InputError(f"{setting}: cannot write {error.filename}: {error.strerror}", fix) from None


def check_home() -> None:
    """Raise InputError unless runs can be recorded. Call it before any node is touched."""
    with chosen_by("ORCH_HOME"):
        runs = make_private_dir(home() / "runs")
        if not os.access(runs, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(runs))


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Replace a record in one step, adding the version of its format."""
    make_private_dir(path.parent)
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w", encoding="utf-8") as file:
            file.write(json.dumps({**record, "format": FORMAT}) + "\n")
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


def read_record(path: Path) -> dict[str, Any] | None:
    """Return a record without its format key, or None if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            record = json.loads(file.readall())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise Damaged(path)
    if record.pop("format") > FORMAT:
        raise OrchError(f"{path}: written by a newer orch", "Upgrade orch to read it.")
    return record
