"""podman on the test hosts, a small image made from this machine's files, and a registry inside the cluster."""

import re
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .base import need, wait_for, write
from .sandbox import quote

IMAGE = "localhost/trainer:latest"
PROGRAMS = """
    bash sh env cat ls sleep echo printf true false test id uname hostname pwd mkdir rm mv cp ln touch chmod chown head
    tail tee tr cut sort wc seq date dirname basename readlink mktemp mkfifo setsid timeout grep sed printenv
""".split()
# What a venv with torch needs of the system, when it is mounted as a volume.
LIBRARIES = "libstdc++.so.6 libgcc_s.so.1 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1".split()

# Default limits above the machine's own hard ones would stop every container.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]
default_sysctls = []
log_driver = "k8s-file"

[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
"""


def enable(hosts, image=IMAGE):
    """Give each host (of a cluster, or in a list) a podman of its own, with `image` in it unless that is None."""
    for program in ("podman", "runc", "catatonit"):
        need(program)
    for host in hosts:
        storage = f'driver = "overlay"\ngraphroot = "{host.folder}/containers"\nrunroot = "/run/containers/storage"\n'
        host.put("/etc/containers/storage.conf", f"[storage]\n{storage}")
        host.put("/etc/containers/containers.conf", CONTAINERS_CONF)
        host.make_private("/var/lib")
        # Containers that are merely killed would leave their cgroups on the real machine.
        host.sandbox.on_close.append(lambda host=host: host.run("/usr/bin/podman rm -fa -t0", check=False, root=True))
    if image:
        add_image(hosts, image)


def add_image(hosts, name, python=True):
    """Import an image with bash, the common tools and, unless `python` is false, python3."""
    hosts = list(hosts)
    archive = image_archive(hosts[0], python)
    command = f"podman import -q --change 'ENV PATH=/usr/local/bin:/usr/bin:/bin' {quote(archive)} {quote(name)}"
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda host: host.run(command, root=True), hosts))


def publish(cluster, name="trainer:latest"):
    """Start a registry on the controller with one image in it, and return the name that hosts pull it by."""
    controller = cluster.controller
    address = f"{controller.address('mgmt')}:5000"
    storage = f"storage: {{filesystem: {{rootdirectory: {controller.folder}/registry}}}}"
    config = write(controller.folder / "registry.yml", f'version: 0.1\n{storage}\nhttp: {{addr: "{address}"}}\n')
    controller.popen([need("docker-registry"), "serve", config], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for host in cluster:
        host.put("/etc/containers/registries.conf", f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    first, image = cluster[0], f"{address}/{name}"
    wait_for(lambda: first.run(f": </dev/tcp/{address.replace(':', '/')}", check=False).code == 0, what="the registry")
    add_image([first], image, python=False)
    first.run(f"podman push -q {image} && podman rmi {image}", root=True)
    return image


def image_archive(host, python):
    """The image's files, packed once for each cluster."""
    path = host.sandbox.folder / f"image-{python}.tar"
    if not path.exists():
        _write_archive(path, python)
    return path


def _write_archive(path, python):
    files = {f"usr/bin/{name}": Path(shutil.which(name, path="/usr/bin:/bin")) for name in PROGRAMS}
    linked = list(files.values())
    if python:
        system_python = Path("/usr/bin/python3").resolve()
        library = Path("/usr/lib") / system_python.name
        files["usr/bin/python3"] = system_python
        kept = (file for file in library.rglob("*") if file.is_file() and "config-3" not in str(file))
        files |= {str(file)[1:]: file for file in kept}
        linked += [system_python, *library.glob("lib-dynload/*.so")]
        linked += Path(sys.base_prefix).glob("lib/python3*/lib-dynload/*.so")
    listing = subprocess.run(["ldd", *linked], capture_output=True, text=True).stdout
    libraries = {Path(found) for found in re.findall(r"(/(?:usr/)?lib\S*) \(0x", listing)}
    libc = next(library for library in libraries if library.name == "libc.so.6")
    libraries |= {libc.with_name(name) for name in LIBRARIES if python and libc.with_name(name).exists()}
    files |= {str(library)[1:]: library for library in libraries}
    with tarfile.open(path, "w", dereference=True) as archive:
        for name, mode in {"tmp": 0o1777, "root": 0o700, "etc": 0o755}.items():
            archive.addfile(_entry(name, type=tarfile.DIRTYPE, mode=mode))
        archive.addfile(_entry("bin", type=tarfile.SYMTYPE, linkname="usr/bin"))
        for name, file in files.items():
            archive.add(file, name)


def _entry(name, **fields):
    entry = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(entry, field, value)
    return entry
