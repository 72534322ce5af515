"""The user's keys, from files and from the agent. Each is read once for all hosts, and only when its turn comes."""

import base64
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko import ECDSAKey, Message, PKey, RSAKey

from orchestrator.remote.access import Answers
from orchestrator.remote.ssh.config import read_text
from orchestrator.remote.ssh.known_hosts import key_type
from orchestrator.remote.ssh.target import Target
from orchestrator.remote.ssh.transport import strings

Sign = Callable[[bytes, str], bytes]  # (data, algorithm) -> signature
AGENT = "the agent"
_CERTIFICATE = "-cert-v01@openssh.com"
_UNREADABLE = (OSError, TypeError, ValueError, UnsupportedAlgorithm)
_LIST_KEYS, _KEYS, _SIGN, _SIGNATURE = b"\x0b", b"\x0c", b"\x0d", b"\x0e"
_RSA_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}
_LIST_SECONDS, _SIGN_SECONDS = 5.0, 60.0  # an agent may wait for a touch before it signs


class Identity(PKey):
    """A public key or a certificate, and the means to sign for it. `label` is its file, or AGENT."""

    def __init__(self, label: str, blob: bytes, sign: Sign) -> None:
        self.label, self.blob, self.sign = label, blob, sign
        self.public_blob = None

    def get_name(self) -> str:
        return key_type(self.blob)

    def asbytes(self) -> bytes:
        return self.blob

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> Message:
        return Message(self.sign(data, (algorithm or self.get_name()).removesuffix(_CERTIFICATE)))


class Keyring:
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._files: dict[str, Identity] = {}
        self._agents: dict[str | None, dict[bytes, Identity]] = {None: {}}
        self._reading, self._signing = threading.Lock(), threading.Lock()

    def identities(self, target: Target, unusable: dict[str, str]) -> Iterator[Identity]:
        """What to offer, in order. `unusable` gets the reason for each file that cannot be offered."""
        for path in target.keys:
            try:
                identity = self._file(path)
            except _UNREADABLE as error:
                in_agent = self._agent(target.agent).get(_public_key(path) or _public_key(f"{path}.pub"))
                if not in_agent:
                    unusable[path] = getattr(error, "strerror", None) or "not a usable private key"
                    continue
                identity = in_agent
            numbers = identity.blob[4 + len(identity.get_name()) :]
            for blob in map(_public_key, (*target.certificates, f"{path}-cert.pub")):
                if numbers in blob and key_type(blob).endswith(_CERTIFICATE):
                    yield Identity(identity.label, blob, identity.sign)
            yield identity
        if not target.only_key_files:
            yield from self._agent(target.agent).values()

    def _file(self, path: str) -> Identity:
        with self._reading:
            if path not in self._files:
                key = _private_key(path, self._answers.passphrases.get(path))
                public = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
                self._files[path] = Identity(path, base64.b64decode(public.split()[1]), _signer(key))
            return self._files[path]

    def _agent(self, path: str | None) -> dict[bytes, Identity]:
        with self._reading:
            if path and path not in self._agents:
                found = self._agents[path] = {}
                with suppress(OSError):
                    reply = _ask_agent(path, _LIST_KEYS, _KEYS, _LIST_SECONDS)
                    for _ in range(min(reply.get_int(), 1024)):
                        blob, _comment = reply.get_binary(), reply.get_binary()
                        found[blob] = Identity(AGENT, blob, partial(self._sign_by_agent, path, blob))
            return self._agents[path]

    def _sign_by_agent(self, path: str, blob: bytes, data: bytes, algorithm: str) -> bytes:
        request = _SIGN + strings(blob, data) + _RSA_FLAGS.get(algorithm, 0).to_bytes(4, "big")
        with self._signing:
            return _ask_agent(path, request, _SIGNATURE, _SIGN_SECONDS).get_binary()


def _ask_agent(path: str, request: bytes, expected: bytes, seconds: float) -> Message:
    """Paramiko's own agent client knows no IdentityAgent, and has no time limit."""
    with socket.socket(socket.AF_UNIX) as agent:
        agent.settimeout(seconds)
        agent.connect(path)
        agent.sendall(strings(request))
        with agent.makefile("rb") as replies:
            reply = replies.read(min(int.from_bytes(replies.read(4), "big"), 1 << 20))
    if reply[:1] != expected:
        raise OSError(0, "the agent refused")
    return Message(reply[1:])


def _public_key(path: str) -> bytes:
    try:
        return base64.b64decode(read_text(path).split()[1], validate=True)
    except (ValueError, IndexError):
        return b""


def _private_key(path: str, passphrase: str | None) -> Any:
    data = Path(path).read_bytes()
    load = forms.load_ssh_private_key if b"OPENSSH PRIVATE KEY" in data else forms.load_pem_private_key
    return load(data, os.fsencode(passphrase) if passphrase else None)


def _signer(key: Any) -> Sign:
    if isinstance(key, ed25519.Ed25519PrivateKey):
        return lambda data, algorithm: strings(algorithm, key.sign(data))
    if not isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey):
        raise UnsupportedAlgorithm("only ssh signs with this kind of key")
    wrapped = RSAKey(key=key) if isinstance(key, rsa.RSAPrivateKey) else ECDSAKey(vals=(key, key.public_key()))
    return lambda data, algorithm: wrapped.sign_ssh_data(data, algorithm).asbytes()


def is_encrypted(path: str) -> bool:
    text, start = read_text(path), "b3BlbnNzaC1rZXktdjEAAAAA"  # OpenSSH's format, up to the name of the cipher
    return "ENCRYPTED" in text or (start in text and f"{start}BG5vbmU" not in text)


def may_open(path: str, passphrase: str) -> bool:
    """False only for a passphrase that is surely wrong: ssh reads kinds of key that we cannot."""
    try:
        _private_key(path, passphrase)
    except _UNREADABLE as error:
        return not isinstance(error, ValueError)
    return True
