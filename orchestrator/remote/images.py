"""Gets a job's container ready on every node at once, before anything is planned or started."""

import re
from collections.abc import Mapping

from orchestrator.errors import NodeError
from orchestrator.events import Reporter
from orchestrator.hosts import fold
from orchestrator.inventory.model import Job
from orchestrator.node.protocol.commands import Prepared, PrepareImage
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.text import decode, printable

_LAYER = re.compile(
    r"^([0-9a-f]{12}): (Pulling fs layer|Already exists|Pull complete)|^Copying blob (\S+)", re.MULTILINE
)
_MEMLOCK_FIX = "RDMA needs more. Use a rootful engine, or raise this user's hard limit with `orch play gpu-access`."
_SETTINGS_FIX = "Put the settings that the job needs in `env`, or mount the file, and any plugin that it names."
_IMAGE_FIX = "Pull or load one image on all of them, or name it by digest, as in IMAGE@sha256:DIGEST."


def describe_pull(output: str) -> str:
    """Off a terminal, Docker tells when a layer is done, and podman only when it begins."""
    layers = {docker or podman: state for docker, state, podman in _LAYER.findall(output)}
    done = sum(state in ("Already exists", "Pull complete") for state in layers.values())
    if not layers:
        return "starting"
    return f"{done}/{len(layers)} layers" if any(layers.values()) else f"layer {len(layers)}"


def get_ready(fleet: Fleet, job: Job, reporter: Reporter) -> None:
    """Pulls the image where it is missing, and tries it. Raises NotReady."""
    if not job.container:
        return
    container = job.container
    pulls: dict[str, str] = {}
    pulled: list[str] = []

    def show_progress() -> None:
        alike: dict[str, list[str]] = {}
        for name, output in dict(pulls).items():
            alike.setdefault("pulled" if name in pulled else describe_pull(output), []).append(name)
        reporter.progress("; ".join(f"{fold(names)} {state}" for state, names in alike.items()))

    def prepare(session: Session) -> Prepared:
        def hear(stream: str, data: bytes) -> None:
            pulls[session.name] = pulls.get(session.name, "")[-(1 << 16) :] + decode(data)
            show_progress()

        try:
            prepared = session.submit(PrepareImage(container), on_event=hear).result()
        except NodeError as error:
            said = printable(pulls.get(session.name, "")).strip().rpartition("\n")[2]
            if said and "pulled" in error.message:
                raise NodeError(error.node, f"{error.message}: {said}", error.fix) from None
            raise
        if session.name in pulls:
            pulled.append(session.name)
            show_progress()
        return prepared

    with reporter.phase(f"Getting {container.image or container.name} ready"):
        ready = fleet.each(prepare).require("cannot run the container")
    if pulled:
        reporter.note(f"Pulled {container.image} on {fold(name for name in ready if name in pulled)}.")
    _warn({name: each.warning for name, each in ready.items()}, _MEMLOCK_FIX, reporter)
    _warn({name: _left_out(each, fleet[name].node.env) for name, each in ready.items()}, _SETTINGS_FIX, reporter)
    closed = "the image has no chown, so what the job writes may be closed to the login"
    _warn({name: closed for name in ready if ready[name].lacks_chown}, "Add coreutils to the image.", reporter)
    token_holders = [name for name, each in ready.items() if each.lacks_hub_token]
    if token_holders and "HF_TOKEN" not in (*job.secrets, *fleet[token_holders[0]].node.env):
        reporter.note(
            f"The container does not get the login's Hugging Face token on {fold(token_holders)}. "
            "If the job needs one, export HF_TOKEN here and add `secrets: [HF_TOKEN]`."
        )
    holders: dict[str, list[str]] = {}
    for name, each in ready.items():
        holders.setdefault(each.image.contents, []).append(name)
    if len(holders) > 1:
        which = "; ".join(f"{ready[names[0]].image.id[:12]} on {fold(names)}" for names in holders.values())
        reporter.warn(f"{container.image or container.name} is not the same image on all nodes: {which}", _IMAGE_FIX)


def _left_out(prepared: Prepared, env: Mapping[str, str]) -> str:
    names = ", ".join(name for name in prepared.left_out if name not in env)
    return names and f"the container goes without the node's {names}"


def _warn(warnings: Mapping[str, str], fix: str, reporter: Reporter) -> None:
    for warning in dict.fromkeys(filter(None, warnings.values())):
        reporter.warn(f"{fold(name for name in warnings if warnings[name] == warning)}: {warning}", fix)
