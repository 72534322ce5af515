"""Decides which of the user's files stay on this machine, and says so."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property

from orchestrator.events import Reporter
from orchestrator.inventory.model import Node
from orchestrator.node import private
from orchestrator.remote.access import Failure
from orchestrator.transfer.wording import some


class LoginKeys:
    """The private keys that orch may log in with, on these nodes and on their jump hosts."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes

    def are_in(self, content: bytes) -> bool:
        """True if a file with this content holds one of the keys, whatever its name."""
        keys = private.keys_in(content)
        return bool(keys and keys & self._keys)

    @cached_property
    def _keys(self) -> set[bytes]:
        from orchestrator.remote.ssh.config import Config
        from orchestrator.remote.ssh.target import resolve

        paths: set[str] = set()
        for_all_nodes = Config()
        for node in self._nodes:
            with suppress(Failure):  # the login will fail too, and say why
                paths.update(path for hop in resolve(for_all_nodes, node).hops for path in hop.keys)
        # IdentityFile may name the public half of a key that the agent holds.
        return {key for path in paths for key in private.keys_in(private.read_if_small(path.removesuffix(".pub")))}


def tell(reporter: Reporter, secrets: Collection[str], login_keys: Collection[str] = (), *, remedy: str) -> None:
    """Names, in one line, the files that were held back."""
    sentences = []
    if secrets:
        sentences.append(f"Not sent, as private: {some(sorted(secrets))}. {remedy}")
    if login_keys:
        sentences.append(f"Your SSH login key is never sent: {some(sorted(login_keys))}.")
    if sentences:
        reporter.note(" ".join(sentences))


def warn_of_login_key(path: str, nodes: Sequence[Node], reporter: Reporter) -> None:
    """Warns if the one file that the user has chosen to copy is a login key."""
    if LoginKeys(nodes).are_in(private.read_if_small(path)):
        message = f"{path} is the key that orch logs in with, and whoever can read a node's copy can log in as you"
        reporter.warn(message, "orch needs no key on the nodes. If your job does, make one for it with ssh-keygen.")
