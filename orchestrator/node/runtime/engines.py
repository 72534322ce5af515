"""Docker or podman on this node: which one works, and the flags that give a container the node's devices."""

from __future__ import annotations

import glob
import json
import os
import resource
import signal
import threading
from contextlib import suppress
from typing import Any, Callable, NamedTuple, Sequence

from ..protocol import Refusal
from ..protocol.commands import Container, Image
from . import login, mounts, processes, provisions

_LIMIT = 120.0
_lock = threading.Lock()
_settled: dict[Container, Setup] = {}
_SUDO = "sudo "
_NO_PROCESS_LIMIT = "--pids-limit=-1"  # as under Docker; podman's 2,048 count threads too
Pull = Callable[[Sequence[str]], bool]  # a command -> whether it worked


class ContainerEngine:
    def __init__(self, command: str) -> None:
        """A path, or `sudo NAME`. Reports keep the engine in this form."""
        self.command = command
        self.sudo = command.startswith(_SUDO)
        self.name = command[len(_SUDO) :] if self.sudo else os.path.basename(command)
        self.argv = (
            [processes.which("sudo", login.environment()) or "sudo", "-n", self.name] if self.sudo else [command]
        )

    @property
    def as_typed(self) -> str:
        """What the user types on the node to run it."""
        return self.command if self.sudo else self.name

    def ask(self, *arguments: str) -> tuple[bool, str]:
        """Whether it worked, and its output or else its complaint."""
        code, output, errors = processes.capture([*self.argv, *arguments], login.environment(), _LIMIT)
        if code == 0:
            return True, output.decode(errors="replace").strip()
        lines = [line for line in errors.decode(errors="replace").splitlines() if line.strip() and "--help" not in line]
        return False, f"no answer within {_LIMIT:g} s" if code is None else " ".join(lines[-1:]) or f"exit code {code}"

    def tell(self, stdin: bytes, *arguments: str) -> None:
        child = processes.Child([*self.argv, *arguments], login.environment())
        child.feed([stdin])
        if child.follow(lambda outlet, data: None, _LIMIT) is None:
            processes.send([-child.pid], signal.SIGKILL)
        child.close()

    def inspect(self, kind: str, name: str) -> dict[str, Any] | None:
        works, answer = self.ask(kind, "inspect", name)
        with suppress(ValueError, LookupError):
            return dict(json.loads(answer)[0]) if works else None
        return {}


class Setup(NamedTuple):
    """What works on this node for one `container:` block."""

    engine: ContainerEngine
    image: Image
    flags: list[str]
    mounts: list[mounts.Mount]  # the user's
    provisions: provisions.Provisions
    warning: str = ""
    is_podman: bool = False


def device_flags(podman: bool, root: str = "", rootless: bool = False) -> list[str]:
    """As in the plan, NVIDIA's cards come before AMD's, which may be the processor's own graphics."""
    amd = os.path.exists(f"{root}/dev/kfd")
    cards = [glob.glob(glob.escape(root) + each) for each in ("/dev/nvidia[0-9]*", "/proc/driver/nvidia/gpus/*")]
    flags = []
    if os.path.exists(f"{root}/dev/nvidiactl") and (any(cards) or not amd):
        flags.append("--device=nvidia.com/gpu=all" if podman else "--gpus=all")
    elif amd:
        render = glob.glob(f"{glob.escape(root)}/dev/dri/*")
        devices = [f"{root}/dev/kfd", *render]
        flags += ["--device=/dev/kfd", *["--device=/dev/dri"][: len(render)], "--security-opt=seccomp=unconfined"]
        # By number: an image's `video` and `render` groups, if it has them, are not the node's.
        groups = sorted({str(os.stat(device).st_gid) for device in devices} - {"0"})
        flags += [f"--group-add={group}" for group in (["keep-groups"] if podman and rootless else groups)]
    if os.path.isdir(f"{root}/dev/infiniband"):
        flags += ["--device=/dev/infiniband", "--cap-add=IPC_LOCK"]
    return [*flags, "--ulimit=memlock=-1:-1"] if flags else flags


def run_flags(container: Container, podman: bool, root: str = "") -> list[str]:
    """orch's own flags give way to the user's `args`."""
    args = container.args
    given = {arg.partition("=")[0] for arg in args}
    defaults = {
        "--network=host": {"--network", "--net"},
        "--ipc=host": {"--ipc", "--shm-size"},  # podman refuses a size beside the host's /dev/shm
        "--log-driver=none": {"--log-driver"},
        **({_NO_PROCESS_LIMIT: {"--pids-limit"}} if podman else {}),
    }
    flags = [flag for flag, rivals in defaults.items() if not rivals & given]
    flags += ["--security-opt=label=disable"] if podman else []
    own_memlock = any("memlock=" in arg for arg in args)
    devices = device_flags(podman, root, rootless=os.getuid() != 0 and not container.sudo)
    flags += [flag for flag in devices if not (own_memlock and "memlock=" in flag)]
    return [*flags, *map(mounts.volume_flag, container.volumes), *args]


def working_engine(container: Container) -> ContainerEngine:
    env, name, sudo = login.environment(), container.name, container.sudo and os.getuid() != 0
    if sudo and not processes.which("sudo", env):
        raise Refusal("sudo is not installed", "Install it, or take `sudo` out of `container`.")
    complaints = []
    for runtime in [container.runtime] if container.runtime else ["docker", "podman"]:
        path = processes.which(runtime, env)
        if path:
            engine = ContainerEngine(_SUDO + runtime if sudo else path)
            question = ["container", "inspect", "--format={{.State.Running}}", name] if name else ["ps", "-q"]
            works, answer = engine.ask(*question)
            if works and answer != "false":
                return engine
            complaints.append(f"{runtime}: {'it has stopped' if works else answer}")
    if not complaints:
        raise Refusal(f"{container.runtime or 'docker or podman'} is not installed", "Install it on the node.")
    said = "; ".join(complaints)
    if name and not is_denial(said):
        raise Refusal(f"the container {name} is not running ({said})", "Start it, or set `image`.")
    fix = "Start its daemon, and add this user to the docker group or set `container.sudo: true`."
    if sudo:
        fix = "Start its daemon, and let this user run it through sudo with no password (NOPASSWD in sudoers)."
    raise Refusal(f"no container engine works ({said})", fix)


def is_denial(complaint: str) -> bool:
    """The engine may well be running, and this user may not ask it."""
    return any(words in complaint.lower() for words in ("sudo", "permission denied", "not allowed"))


def settle(container: Container, pull: Pull | None = None) -> Setup:
    """Tried once for each helper. Without `pull`, a missing image is refused."""
    if container not in _settled:
        with _lock:
            if container not in _settled:
                engine, name = working_engine(container), container.name
                _settled[container] = _try_running(engine, name) if name else _try_image(engine, container, pull)
    return _settled[container]


def _identify(details: dict[str, Any]) -> Image:
    """An image's id depends on how it was stored and when it was built, so its contents are compared."""
    import hashlib  # slow to load, and most jobs have no container

    config = details.get("Config") or {}
    contents = repr([(details.get("RootFS") or {}).get("Layers"), config.get("Env") or [], config.get("User") or ""])
    return Image(details.get("Id", "").rpartition(":")[2], hashlib.sha256(contents.encode()).hexdigest())


def _try_running(engine: ContainerEngine, name: str) -> Setup:
    details = engine.inspect("container", name) or {}
    image = _identify(engine.inspect("image", details.get("Image", name)) or {})
    binds = [each for each in details.get("Mounts") or () if each.get("Type") == "bind"]
    output = engine.ask("exec", name, "bash", "-c", provisions.TRIAL)[1]
    seen = [mounts.Mount(each["Source"], each["Destination"], each["RW"]) for each in binds]
    return Setup(engine, image, [], seen, provisions.choose(output, {}, is_running=True))


def _try_image(engine: ContainerEngine, container: Container, pull: Pull | None) -> Setup:
    image = str(container.image)
    for volume in container.volumes:
        source = os.path.expanduser(volume.partition(":")[0])
        if source.startswith("/") and ":" in volume and not os.path.exists(source):  # Docker would make it, as root
            raise Refusal(f"the volume {source} is missing", "Create or mount it, or correct `container.volumes`.")
    details = engine.inspect("image", image)
    if details is None:
        if not pull:
            raise Refusal(f"the image {image} has not been pulled yet; `orch up` pulls it")
        if not pull([*engine.argv, "pull", image]):
            fix = f"Check the image's name, and `{_SUDO * engine.sudo}{engine.name} login` on the node."
            raise Refusal(f"{image} could not be pulled", fix)
        details = engine.inspect("image", image) or {}
    is_podman = engine.name == "podman" or "podman" in engine.ask("--version")[1].lower()
    flags = run_flags(container, is_podman)
    caches, warning = provisions.cache_folders(), ""
    while True:  # each round does without one thing that the engine has complained of
        trial = [*flags, *provisions.trial_flags(caches), "--entrypoint=bash", image, "-c", provisions.TRIAL]
        works, answer = engine.ask("run", "--rm", *trial)
        if works:
            given = provisions.choose(answer, caches)
            return Setup(engine, _identify(details), flags, mounts.named_in(flags), given, warning, is_podman)
        if any(folder in answer for folder in caches.values()):
            caches = {}
        elif "pids" in answer and _NO_PROCESS_LIMIT in flags:
            flags.remove(_NO_PROCESS_LIMIT)
        elif "limit" in answer and flags != (modest := _within_hard_limits(flags)):
            flags, hard = modest, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
            if hard >= 0 and any("memlock=" in flag for flag in flags):
                warning = f"{engine.name} cannot grant the memlock limit, so it is {hard >> 10} KiB"
        else:
            fix = "Check `container.args`, and that the image has bash. NVIDIA GPUs need the NVIDIA Container Toolkit."
            raise Refusal(f"{engine.name} cannot run {image}: {answer}", fix)


def _within_hard_limits(flags: list[str]) -> list[str]:
    """An engine that may not raise limits can fail on its own defaults too."""
    limits = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    hard = {name: resource.getrlimit(kind)[1] for name, kind in limits.items()}
    with open("/proc/sys/kernel/pid_max") as file:  # podman lowers its own limit to this
        hard["nproc"] = min(hard["nproc"], int(file.read()))
    values = {name: f"{name}={limit}:{limit}" for name, limit in hard.items()}
    kept = [flag.partition("memlock=")[0] + values["memlock"] if "memlock=" in flag else flag for flag in flags]
    return kept + [f"--ulimit={value}" for name, value in values.items() if not any(f"{name}=" in f for f in flags)]
