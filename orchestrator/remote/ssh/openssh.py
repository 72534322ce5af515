"""The system's ssh as a transport: for what Paramiko cannot do, and for `connection: openssh`."""

import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from shlex import join, quote
from typing import TypeVar

from orchestrator.inventory.model import Node
from orchestrator.remote import causes
from orchestrator.remote.access import Answers, Failure, LockedKey, NeedsSsh, NewHostKey, locked, unknown_host
from orchestrator.remote.attempt import CONNECT_SECONDS, LOGIN_SECONDS, ConnectionTry, Dropped, Gate
from orchestrator.remote.bootstrap import NoHelper
from orchestrator.remote.pipe import Pipe, ProcessPipe
from orchestrator.remote.ssh.askpass import Askpass
from orchestrator.remote.ssh.config import Config, as_options
from orchestrator.remote.ssh.target import Target, resolve

T = TypeVar("T")
_SSH_FAILED = 255
_OPTIONS = (
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    "PermitLocalCommand=no",
    "NumberOfPasswordPrompts=1",
    "LogLevel=INFO",
)
_NEW_KEY = re.compile(r"authenticity of host '([^' ]+).*?(\S+) key fingerprint is:? (SHA256:[\w+/]+)", re.S)
_OWN_LINES = re.compile(r"^(\w+_exchange_identification|Connection (closed|reset) by|Warning: Perm).*\n", re.M)
_PASSPHRASE = re.compile(r"passphrase for (?:key )?'(.*)'")


class OpenSsh:
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._askpass = Askpass()
        self._jump_hosts = Gate()

    def run(
        self,
        target: Target,
        command: str,
        attempt: ConnectionTry,
        greet: Callable[[Pipe], T],
        before: NeedsSsh | None,
        *for_all_hops: str,
    ) -> T:
        """ssh does not say when it has logged in, so `greet` is part of the login. `before` is how Paramiko fared."""
        unanswered: list[Failure] = []
        password = None if before and before.password_refused else self._answers.access.password
        with ExitStack() as login:
            if target.jump or target.proxy_command:
                login.enter_context(self._jump_hosts.passing(attempt))
            env = login.enter_context(self._askpass.answering(partial(self._answer, target, password, unanswered)))
            seconds = max(1, math.ceil(min(target.connect_timeout or CONNECT_SECONDS, attempt.seconds_left - 1.5)))
            attempt.step(seconds + LOGIN_SECONDS, "timed out: ssh did not finish the login", "Try `ssh -v` to it.")
            options = [*_OPTIONS, f"ConnectTimeout={seconds}"]
            if self._answers.access.accept_new:
                options.append("StrictHostKeyChecking=accept-new")
            if password is None:
                options += ["PasswordAuthentication=no", "KbdInteractiveAuthentication=no"]
            argv = ["ssh", "-Txa", *(f"-o{option}" for option in options), *_route(target, for_all_hops)]
            pipe = ProcessPipe([*argv, "--", target.alias, command], env, stop_on_close=True)
            attempt.own(pipe.close)
            try:
                return greet(pipe)
            except NoHelper as ended:
                if pipe.exit_code != _SSH_FAILED:
                    raise
                failure = unanswered[0] if unanswered else _explain(pipe.last_words(), target, before) or ended
        has_own_keys = any(hop.key_files for hop in target.hops)  # which ssh offers only after all the agent's
        if failure.message == causes.too_many_keys().message and has_own_keys and not for_all_hops:
            return self.run(target, command, attempt, greet, before, "-oIdentitiesOnly=yes")
        raise failure

    def close(self) -> None:
        self._askpass.close()

    def _answer(self, target: Target, password: str | None, unanswered: list[Failure], prompt: str) -> str | None:
        if new := _NEW_KEY.search(prompt):
            key = NewHostKey(new[1], new[2], new[3])
            if self._answers.trusts(key):
                return "yes"
            unanswered.insert(0, unknown_host(key))
            return "no"
        if file := _PASSPHRASE.search(prompt):  # which shows only the first 100 characters of the path
            path = next((path for hop in target.hops for path in hop.keys if path[:100] == file[1]), file[1])
            if path not in self._answers.passphrases:
                unanswered.append(locked(LockedKey(path, partial(_opens, path))))
            return self._answers.passphrases.get(path)
        return password if "password" in prompt.lower() else None


def destination(node: Node) -> list[str]:
    """What the inventory adds to ssh's own configuration."""
    return [*_route(resolve(Config(), node)), "--", node.host]


def _route(target: Target, for_all_hops: Sequence[str] = ()) -> list[str]:
    """ssh's options for one hop. -J hands none on, so a jump host that needs any is reached by a ProxyCommand."""
    options, given = [*for_all_hops], dict(target.given)
    if target.strictness == "no":  # with `no`, ssh lets a changed key pass
        options.append("-oStrictHostKeyChecking=accept-new")
    if target.spare_key:
        given["identityfile"] = [path.replace("%", "%%") for path in target.keys if os.path.exists(path)]
    if target.jump and (for_all_hops or any(hop.spare_key or hop.strictness == "no" for hop in target.jump.hops)):
        given.pop("proxyjump", None)
        jump = join(["ssh", *_route(target.jump, for_all_hops), target.jump.alias]).replace("%", "%%")
        options.append(f"-oProxyCommand={jump} -W '[%h]:%p'")
    return [*options, *as_options(given)]


def _opens(path: str, passphrase: str) -> bool:
    from orchestrator.remote.ssh.login import may_open

    return may_open(path, passphrase)


def _explain(words: str, target: Target, before: NeedsSsh | None) -> Failure | None:
    if revoked := re.search(r"REVOKED HOST KEY|revoked by file (.*\S)", words):
        return causes.revoked_key(revoked[1] or "known_hosts")
    if "IDENTIFICATION HAS CHANGED" in words:
        place = re.search(r"Offending \S+ key in (.*):(\d+)", words)
        host = re.search(r"[Hh]ost key for (\S+) has changed", words)
        repair = f"ssh-keygen -R {quote(host[1] if host else target.known_as)}"
        if not place:
            return causes.changed_key("known_hosts", repair)
        return causes.changed_key(f"{place[1]}:{place[2]}", f"{repair} -f {quote(place[1])}")
    if "Host key verification failed" in words:
        return unknown_host(None)
    if "Too many authentication failures" in words:
        return causes.too_many_keys()
    if offer := re.search(r"Unable to negotiate with .*?: (.*\S)", words):
        message = f"no algorithm in common with its server: {causes.last_lines(offer[1])}"
        return Failure(message, "Allow one of these in ~/.ssh/config.")
    if denied := re.search(r"(\S+)@(\S+): Permission denied \((.*)\)", words):
        where = "" if denied[2].lower() == target.host or not target.jump else f"jump host {denied[2]}: "
        if before and before.login_refused and before.message.startswith("jump host ") == bool(where):
            return Failure(before.message, before.fix)  # it lists what was tried
        return Failure(f"{where}the login as {denied[1]} was refused (it takes {denied[3]})", causes.CHECK_LOGIN)
    if target.proxy_command and (said := causes.last_lines(_OWN_LINES.sub("", words))):
        return Failure(f"its ProxyCommand failed: {said}", "Check ProxyCommand in ~/.ssh/config.")
    own = re.search(r"^ssh: (?:connect to host|Could not resolve hostname) ([^\s:]+)(?: port (\d+))?.*", words, re.M)
    if own and target.jump and (failure := causes.of_network(own[0], int(own[2] or 22))):
        return Failure(f"jump host {own[1]}: {failure.message}", failure.fix)
    return causes.of_network(words, target.port) or (Dropped() if causes.was_dropped(words) else None)
