"""Runs a command on all hosts at once: speed_peers.py fabric|paramiko HOST,HOST COMMAND

Neither checks host keys, prefixes lines or stores anything.
"""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def with_fabric(hosts, command):
    import fabric

    fabric.ThreadingGroup(*hosts).run(command, in_stream=False)


def with_paramiko(hosts, command):
    import paramiko

    key = paramiko.Ed25519Key.from_private_key_file(Path.home() / ".ssh/id_ed25519")

    def run(host):
        connection = socket.create_connection((host, 22))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with paramiko.Transport(connection) as transport:
            transport.connect(username="root", pkey=key)
            channel = transport.open_session()
            channel.exec_command(command)
            while data := channel.recv(1 << 20):
                sys.stdout.buffer.write(data)
            return channel.recv_exit_status()

    with ThreadPoolExecutor(len(hosts)) as pool:
        sys.exit(any(list(pool.map(run, hosts))))


if __name__ == "__main__":
    {"fabric": with_fabric, "paramiko": with_paramiko}[sys.argv[1]](sys.argv[2].split(","), sys.argv[3])
