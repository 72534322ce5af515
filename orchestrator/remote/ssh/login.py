"""Offers keys and the password through Paramiko. What that does not get in is left to the system's ssh."""

from functools import partial

import paramiko

from orchestrator.remote import causes
from orchestrator.remote.access import LockedKey, NeedsSsh
from orchestrator.remote.ssh.identities import AGENT, Identity, Keyring, is_encrypted, may_open
from orchestrator.remote.ssh.target import Target
from orchestrator.remote.ssh.transport import Transport

_KEYS_BEFORE_PASSWORD = 3  # sshd hangs up after six failures
_PASSWORD = "the password"


class Login:
    def __init__(self, transport: Transport, target: Target, password: str | None) -> None:
        self._transport, self._target, self._password = transport, target, password
        self._methods = ["publickey", "password"]  # until the server says what it takes
        self._offered: dict[bytes, str] = {}
        self._unusable: dict[str, str] = {}
        self._password_tried = self._password_refused = self._partly_accepted = False

    def run(self, keyring: Keyring) -> None:
        try:
            for identity in keyring.identities(self._target, self._unusable):
                if identity.blob not in self._offered:
                    self._offer_key(identity)
                if len(self._offered) == _KEYS_BEFORE_PASSWORD:
                    self._offer_password()
                if self._transport.is_authenticated() or "publickey" not in self._methods:
                    break
            if not self._offered:
                self._ask(partial(self._transport.auth_none, self._target.user))
            self._offer_password()
        except (paramiko.SSHException, OSError, EOFError):
            pass  # the server hung up, or the agent did not sign
        if not self._transport.is_authenticated():
            raise self._refusal()

    def _ask(self, request: partial[list[str]]) -> bool:
        """Whether the server took it, as the whole login or as a part."""
        try:
            self._methods, self._partly_accepted = request(), True
            return True
        except paramiko.BadAuthenticationType as error:
            self._methods = list(error.allowed_types)
        except paramiko.AuthenticationException:
            pass
        return False

    def _offer_key(self, key: Identity) -> None:
        self._offered[key.blob] = key.label
        # An agent may ask its user before each signature.
        if key.label != AGENT or self._transport.would_accept(self._target.user, key.blob):
            self._ask(partial(self._transport.auth_publickey, self._target.user, key))

    @property
    def _takes_password(self) -> bool:
        return "password" in self._methods or "keyboard-interactive" in self._methods

    def _offer_password(self) -> None:
        if self._password is not None and self._takes_password and not self._password_tried:
            taken = self._ask(partial(self._transport.auth_password, self._target.user, self._password))
            self._password_tried = True
            self._password_refused = not taken and self._takes_password and self._transport.is_active()

    def _refusal(self) -> NeedsSsh:
        refused = f"the login as {self._target.user} was refused"
        labels = dict.fromkeys([*self._offered.values(), *[_PASSWORD] * self._password_refused])
        encrypted = [path for path in self._unusable if is_encrypted(path)]
        named = [path for path in self._unusable if path in self._target.key_files and path not in encrypted]
        tried = f"tried {', '.join(labels)}" if labels else "no key was found"
        message = f"{refused} ({'; '.join([*(f'{path}: {self._unusable[path]}' for path in named), tried])})"
        fix = "Check the password, and `user` in the inventory." if self._password_refused else causes.CHECK_LOGIN
        if "publickey" not in self._methods and self._takes_password and self._password is None:
            message, fix = f"{refused}: it needs a password", "Pass --ask-pass."
        elif self._partly_accepted and not self._password_refused:
            message = "the login asks for more than a key and a password"
            fix = "Log in once with ssh's ControlMaster and ControlPersist; orch then uses that connection."
        elif "publickey" not in self._methods and not self._takes_password:
            message = f"{refused}: it takes only {', '.join(self._methods)}"
        lock = LockedKey(encrypted[0], partial(may_open, encrypted[0])) if encrypted else None
        return NeedsSsh(message, fix, "login", lock, self._password_refused)
