"""Who starts a run. The name keeps colleagues from each other's runs by mistake; it proves nothing."""

import getpass
import os
from functools import lru_cache

from orchestrator.text import printable

_MOST_BYTES = 48  # it is part of a socket's name on the nodes
_STOCK_LOGINS = {"root", "admin", "user", "ubuntu", "debian", "centos", "rocky", "ec2-user", "azureuser", "opc"}


def me() -> str:
    """Return the user's name as an owner. It has no host name, so that a person's runs are theirs from any machine."""
    try:
        name = os.environ.get("ORCH_OWNER", "").strip() or os.environ.get("USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        name = f"uid {os.getuid()}"
    return tidied(name)


def is_anonymous() -> bool:
    """Whether the user goes by a login that comes with a system image, which a colleague's machine may have too."""
    return me() in _STOCK_LOGINS and not os.environ.get("ORCH_OWNER", "").strip()


@lru_cache(maxsize=64)
def tidied(name: str) -> str:
    """Make an owner's name one short printable line, whether it comes from a variable or from a node."""
    return " ".join(printable(name).split()).encode(errors="replace")[:_MOST_BYTES].decode(errors="ignore").strip()
