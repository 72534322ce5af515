"""One TLS connection that carries frames. Both ends hold the same throw-away certificate, and trust no other."""

from __future__ import annotations

import os
import socket
import ssl
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from typing import Any

from .protocol.credentials import Credentials
from .rpc import wire

_RECORD_BYTES = 1 << 14  # the most that one TLS record holds (RFC 8446, section 5.1)
_CHUNK_BYTES = 1 << 18  # many records for each system call, and few enough to stay in the processor's cache


@lru_cache(maxsize=4)
def context(credentials: Credentials, *, serves: bool) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if serves else ssl.PROTOCOL_TLS_CLIENT)
    made.check_hostname = False  # the certificate names no host
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(cadata=credentials.certificate)
    with ExitStack() as opened:  # `ssl` reads keys only from paths, and this one must not reach a disk
        paths = []
        for text in (credentials.certificate, credentials.key):
            reading, writing = os.pipe()
            opened.callback(os.close, reading)
            with open(writing, "w") as pipe:
                pipe.write(text)
            paths.append(f"/dev/fd/{reading}")
        made.load_cert_chain(*paths)
    return made


class Stream:
    """Sends and receives frames over a connected socket, from one thread at a time. A failure raises OSError.

    It encrypts in memory and uses the socket itself, because an `SSLSocket` makes system calls for every record.
    """

    def __init__(self, connection: socket.socket, credentials: Credentials, *, serves: bool) -> None:
        """Do the handshake."""
        self.socket = connection
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context(credentials, serves=serves).wrap_bio(self._incoming, self._outgoing, server_side=serves)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while not self._shake_hands():
            self._fill()

    def send(self, message: dict[str, Any], blob: bytes = b"") -> None:
        self._tls.write(wire.head(message, blob))
        view = memoryview(blob)
        for start in range(0, len(blob), _CHUNK_BYTES):
            self._tls.write(view[start : start + _CHUNK_BYTES])
            self._flush()
        self._flush()

    def receive(self) -> tuple[dict[str, Any], bytes]:
        """Wait for the next frame, and return its message and its blob."""
        try:
            return wire.read(self._read_exactly)
        except wire.FrameError as error:
            raise ConnectionError(str(error)) from None

    def close(self) -> None:
        """Close the connection, and wake a thread that waits on it."""
        with closing(self.socket), suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _shake_hands(self) -> bool:
        """Take the handshake as far as what has arrived allows. True once it is done."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._flush()  # also after a failure, which tells the other end why
        return True

    def _read_exactly(self, count: int) -> bytes:
        records = []
        while count:
            try:
                record = self._tls.read(min(count, _RECORD_BYTES))
            except ssl.SSLWantReadError:
                self._fill()
                continue
            if not record:
                raise ConnectionError("the connection was closed")
            records.append(record)
            count -= len(record)
        return b"".join(records)

    def _fill(self) -> None:
        data = self.socket.recv(_CHUNK_BYTES)
        if not data:
            raise ConnectionError("the connection was closed")
        self._incoming.write(data)

    def _flush(self) -> None:
        if self._outgoing.pending:
            self.socket.sendall(self._outgoing.read())
