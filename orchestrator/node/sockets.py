from __future__ import annotations

import socket


def family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen(address: str) -> socket.socket:
    listener = socket.socket(family(address))
    try:
        listener.bind((address.encode(), 0))
    except OSError:
        listener.bind(("", 0))  # behind NAT, the address that peers use is none of the node's own
    listener.listen(128)
    listener.setblocking(False)
    return listener
