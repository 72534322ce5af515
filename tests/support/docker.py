"""Debian's dockerd on the test hosts, rootful, as scripts/install-test-tools unpacks it."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .base import SYSTEM_PATH, Unavailable, need, wait_for, write
from .host import USER_ID
from .podman import IMAGE, image_archive
from .sandbox import quote

UNPACKED = Path.home() / ".cache/orch-tests/docker"


def enable(hosts):
    """Give each host a daemon of its own, which holds IMAGE and which the login may use."""
    need("runc")
    if not UNPACKED.exists():
        raise Unavailable("needs dockerd: run scripts/install-test-tools")
    hosts = list(hosts)
    for host in hosts:
        _start(host)
    for host in hosts:
        wait_for(lambda host=host: host.run("docker ps", check=False).code == 0, what=f"dockerd on {host.name}")
    add_image(hosts, IMAGE)


def add_image(hosts, name, *changes, python=True):
    """Import the image of `podman.add_image`, with Dockerfile lines such as "USER 1000"."""
    flags = " ".join(f"--change {quote(line)}" for line in ("ENV PATH=/usr/bin HOME=/root", *changes))
    command = f"docker import {flags} {quote(image_archive(hosts[0], python))} {quote(name)}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda host: host.run(command, root=True), hosts))


def only_through_sudo(host):
    """Close the daemon to the login, and let it run `sudo docker` and nothing else."""
    host.run("chgrp root /run/docker.sock", root=True)
    host.run(f"echo '{host.user} ALL=(root) NOPASSWD: /usr/local/bin/docker' >>/etc/sudoers", root=True)


def _start(host):
    shutil.copy(UNPACKED / "usr/bin/docker", host.bin)
    cgroup = f"{host.sandbox.folder.name}-{host.name}"
    settings = {
        "data-root": f"{host.folder}/docker",
        "group": str(USER_ID),
        "cgroup-parent": f"/{cgroup}",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": "none",
        "iptables": False,
        "ip-forward": False,
        # The usual limit may be above the machine's own hard one.
        "default-ulimits": {"nofile": {"Name": "nofile", "Soft": 1024, "Hard": 1024}},
    }
    config = write(host.folder / "daemon.json", json.dumps(settings))
    host.make_private("/opt")  # containerd makes a folder there
    path = f"{UNPACKED}/usr/sbin:{UNPACKED}/usr/bin:{SYSTEM_PATH}"
    log = host.folder / "dockerd.log"
    host.spawn(f"PATH={quote(path)} exec dockerd --config-file {quote(config)} >{quote(log)} 2>&1", root=True)
    # The janitor ends the daemon, but would leave these on the real machine.
    tidy = f"docker ps -q | xargs -r docker rm -f; rmdir /sys/fs/cgroup/{{,*/}}{cgroup}"
    host.sandbox.on_close.append(lambda: host.run(tidy, check=False, root=True))
