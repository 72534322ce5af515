"""From what the user typed to a Cluster whose nodes hold their final settings."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.errors import InputError
from orchestrator.inventory import formats, hostfile, job, textfile
from orchestrator.inventory.draft import Draft
from orchestrator.inventory.keys import Settings
from orchestrator.inventory.mistakes import Mistakes
from orchestrator.inventory.model import Cluster, Node
from orchestrator.inventory.select import groups_of, limit_to
from orchestrator.node.secrets import looks_like_token

MAX_VARIABLES = 5_000_000

_DEFAULT_FILES = ("inventory.yml", "inventory.yaml")
_FILE_ENDINGS = (".yml", ".yaml", ".json", ".ini", ".txt", ".cfg", ".csv", ".tsv")


def load(
    source: str | os.PathLike[str] | None = None,
    *,
    limit: str | None = None,
    job_file: str | os.PathLike[str] | None = None,
    template: str | None = None,
    settings: Iterable[str] | None = (),
    command: Sequence[str] | None = None,
) -> Cluster:
    """`source` is a file in any known format, or a list of hosts. `command` is the words after `--`."""
    draft, origin, folder = _read(_default_source() if source is None else os.fspath(source))
    files = [job.Layer(draft.job, folder)] if draft.job else []
    if "" in (job_file, template):
        raise InputError(f"{'--job' if job_file == '' else '--template'} is empty", "Name one, or leave it out.")
    if job_file:
        files.append(job.file_layer(os.path.expanduser(job_file)))
    resolved = job.resolve(files, job.command_line_layers(settings or (), template, command), folder)
    layers = {
        name: [draft.defaults, resolved.below_nodes, own, resolved.above_nodes] for name, own in draft.nodes.items()
    }
    _check_size(layers.values(), origin)
    nodes = [_node(name, own, folder) for name, own in layers.items()]
    chosen = limit_to(nodes, limit)
    Mistakes.raise_all(draft.unusable[node.name] for node in chosen if node.name in draft.unusable)
    if all(node.spare for node in chosen):
        raise InputError(f"{origin}: every node is a spare", "Take `spare` off the nodes that should work.")
    notes = (*draft.notes, *_token_hints(chosen))
    job_path = os.path.abspath(os.path.expanduser(job_file)) if job_file else ""
    return Cluster(chosen, resolved.job, origin, {**groups_of(nodes), **draft.groups}, notes, job_path)


def varied(
    cluster: Cluster,
    *,
    limit: str | None = None,
    job_file: str | None = None,
    template: str | None = None,
    settings: Iterable[str] | None = (),
    command: Sequence[str] | None = None,
) -> Cluster:
    """An earlier run's cluster, with the changes that `load` takes."""
    files = [job.file_layer(os.path.expanduser(job_file))] if job_file else []
    typed = job.command_line_layers(settings or (), template, command)
    resolved = job.resolve(files, typed, cluster.job.base_dir, cluster.job)
    cleared = {key: None for layer in typed for key in layer.cleared if key in job.PER_NODE and key != "env"}
    changes: Settings = {**cleared, **job.merge(resolved.below_nodes, resolved.above_nodes)}
    nodes = [replace(node, **job.merge({"env": node.env}, changes)) for node in cluster.nodes]
    notes = tuple(dict.fromkeys([*cluster.notes, *_token_hints(nodes)]))
    return replace(cluster, nodes=limit_to(nodes, limit), job=resolved.job, notes=notes)


def _token_hints(nodes: Iterable[Node]) -> list[str]:
    variables = {variable for node in nodes for variable in node.env.items()}
    names = sorted({name for name, value in variables if looks_like_token(name, value)})
    return [
        f"env.{name} looks like a token, and `env` is stored with the run. "
        f"Write `secrets: [{name}]` instead, and export {name} where orch runs."
        for name in names
    ]


def _default_source() -> str:
    source = os.environ.get("ORCH_INVENTORY") or next(filter(os.path.exists, _DEFAULT_FILES), None)
    if not source:
        fix = "Write one with `orch init HOSTS…`, or name one: -i FILE, or -i gpu1,gpu2"
        raise InputError("no inventory: there is no ./inventory.yml, and $ORCH_INVENTORY is not set", fix)
    return source


def _read(source: str) -> tuple[Draft, str, str]:
    """The draft, what Cluster.source calls it, and the folder where its paths start."""
    path = os.path.expanduser(source) if "\0" not in source else source
    _refuse_a_script(source)
    if os.path.exists(path) or "/" in path or path.endswith(_FILE_ENDINGS):
        draft, origin = formats.read_file(path), os.path.abspath(path)
        folder = origin if os.path.isdir(path) else os.path.dirname(origin) if os.path.isfile(path) else os.getcwd()
    elif re.search(r"[,\[\uff0c]", source):
        draft, origin, folder = hostfile.read_typed(source), source, os.getcwd()
    else:  # a mistyped file name must not be looked up as a host
        fix = textfile.similar_file(path) or f"For a single host, add a comma: -i {source or 'gpu1'},"
        raise InputError(f"{source or repr(source)}: no such file", fix)
    if not draft.nodes:
        raise InputError(f"{source}:1: there are no nodes", "List them, as in `nodes: [gpu1, gpu2]`.")
    return draft, origin, folder


def _refuse_a_script(source: str) -> None:
    """Catches `orch up train.py`. Ansible's inventory scripts, which take `--list`, get a message of their own."""
    runner = {".py": "torchrun", ".sh": "bash"}.get(os.path.splitext(source)[1])
    if not runner or "," in source:
        return
    if os.path.isfile(source) and os.access(source, os.X_OK) and "--list" in textfile.read(source):
        return
    raise InputError(f"{source} is not an inventory", f"To run it: orch up -- {runner} {shlex.quote(source)}")


def _check_size(nodes: Iterable[list[Settings]], origin: str) -> None:
    total = sum(len(layer.get(key, ())) for layers in nodes for layer in layers for key in ("env", "vars", "groups"))
    if total > MAX_VARIABLES:
        raise InputError(f"{origin}: more than {MAX_VARIABLES:,} variables over all nodes", "Split the inventory.")


def _node(name: str, layers: list[Settings], folder: str) -> Node:
    final: dict[str, Any] = {key: value for layer in layers for key, value in layer.items()}
    for key in ("env", "vars"):
        final[key] = {inner: value for layer in layers for inner, value in layer.get(key, {}).items()}
    final["groups"] = tuple(dict.fromkeys(group for layer in layers for group in layer.get("groups", ())))
    final["host"] = final["host"][0] if "host" in final else name
    if "key" in final:
        final["key"] = os.path.normpath(os.path.join(folder, os.path.expanduser(final["key"])))
    if final.get("connection") == "local" and not final.get("workdir", "").startswith("~"):
        final["workdir"] = os.path.normpath(os.path.join(folder, final.get("workdir", "")))
    return Node(name, **final)
