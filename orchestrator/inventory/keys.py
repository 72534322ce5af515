"""The tables of every key that an inventory may have, and the reading of a mapping by such a table.

Files, `--set`, Ansible's `orch_*` variables, the JSON Schema and the manual's reference all go by these tables. To add
a key, add a row here and a field of the same name in `model.py`. Its description is what users read, so it is one or
two whole sentences that give the default.

These are tables, where pydantic would be usual, because each value is read from its source text and keeps its line.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.inventory import kinds
from orchestrator.inventory.kinds import Kind, list_of, one_of, whole_number, words
from orchestrator.inventory.mistakes import Mistakes, choose_from, lookalike, quoted
from orchestrator.inventory.yamlfile import Item
from orchestrator.text import suggestion

Settings = dict[str, Any]  # values that have been read and checked, by key


class Key(NamedTuple):
    """A row of a table: the kind of value that a key takes, and its description."""

    kind: Kind
    help: str


def read(item: Item, table: Mapping[str, Key], what: str) -> Settings:
    """Return the checked values of a mapping, which messages call `what`. A key with no value counts as left out."""
    settings = {}
    with Mistakes() as mistakes:
        for name, value in item.mapping(what).items():
            with mistakes.noted():
                if name not in table:
                    raise unknown(value, name, table, what)
                is_home_folder = value.value == "~" and name in ("workdir", "state_dir")  # to YAML, ~ is null
                if is_home_folder or not value.is_null:
                    settings[name] = table[name].kind.read(value, name)
    return settings


def unknown(item: Item, name: str, table: Mapping[str, object], what: str) -> InputError:
    """Return the error for a key that is not in `table`, with a guess at what the user meant."""
    meant = _SYNONYMS.get(name, name.removeprefix("ansible_"))
    if meant in table:
        fix = f'Did you mean "{meant}"?'
    elif "pass" in name:
        fix = "orch keeps no passwords: use a key, or --ask-pass."
    elif name in ("ready", "needs") and table is JOB:
        fix = "It belongs under one of the job's `roles`."
    elif name in JOB:
        fix = "It belongs under `job:`."
    elif name in NODE:
        fix = "It belongs under a node, or under `defaults:`."
    elif name in ("defaults", "nodes", "job"):
        fix = "It belongs at the start of a line in the inventory."
    elif name.startswith(tuple(f"{key}:" for key in table)):
        fix = "Put a space after the colon."
    elif table is JOB and not lookalike(name) and not suggestion(name[:60].lower(), table):
        fix = "For a variable, write env.NAME; for a template, params.NAME. `orch inventory --schema` lists the keys."
    else:
        fix = choose_from(name, table)
    return item.mistake(f"unknown key {quoted(name)} in {what}", fix)


def schema_of(table: Mapping[str, Key]) -> dict[str, Any]:
    """Return the JSON Schema of a mapping that has the keys of `table`."""
    properties = {name: {"description": key.help, **key.kind.schema} for name, key in table.items()}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


# What other tools call a key, and orch's name for it. These only serve as suggestions.
_SYNONYMS = {
    **dict.fromkeys(("gpus", "slots", "nproc", "num_gpus", "gpus_per_node"), "nproc_per_node"),
    **dict.fromkeys(("ip", "address", "hostname"), "host"),
    **dict.fromkeys(("identity_file", "ssh_key", "key_file", "private_key"), "key"),
    **dict.fromkeys(("bastion", "proxy_jump", "gateway"), "jump"),
    **dict.fromkeys(("interface", "ifname"), "nic"),
    **dict.fromkeys(("cwd", "dir"), "workdir"),
    **dict.fromkeys(("cmd", "run", "script"), "command"),
    **dict.fromkeys(("num_nodes", "node_count"), "nnodes"),
    **dict.fromkeys(("timeout", "walltime"), "time_limit"),
    **dict.fromkeys(("url", "webhook"), "url_from"),
    "environment": "env",
    "hosts": "nodes",
}

NODE = {
    "host": Key(
        kinds.HOSTS,
        "The name or address that SSH connects to, or a range of equal length for a range of nodes. "
        "The default is the node's name.",
    ),
    "user": Key(kinds.USER, "The SSH login. The default comes from `~/.ssh/config`, or else is your own user name."),
    "port": Key(kinds.PORT, "The SSH port. The default comes from `~/.ssh/config`, or else is 22."),
    "key": Key(
        kinds.PATH,
        "A private key file, relative to the inventory. "
        "By default orch uses your SSH agent and the keys that `ssh` would try.",
    ),
    "jump": Key(
        kinds.JUMP,
        "The jump host, as `[user@]host[:port]`, with commas for a chain of them. "
        "The default comes from `~/.ssh/config`.",
    ),
    "connection": Key(
        one_of("ssh", "openssh", "local"),
        "How orch reaches the node: `ssh` is the built-in client, `openssh` runs the system's `ssh`, "
        "and `local` is this machine. The default is `ssh`.",
    ),
    "python": Key(
        kinds.PATH,
        "The Python, 3.8 or later, that runs orch's helper on the node; it need not be the job's. "
        "By default orch looks for one.",
    ),
    "state_dir": Key(
        kinds.PATH,
        "The folder on the node where orch keeps logs and state. The default is `~/.local/state/orch-node`.",
    ),
    "nic": Key(
        list_of(kinds.NIC, split=words),
        "The network interface for training: a name, a CIDR, or a list of them. "
        "By default orch finds a network on which the nodes reach each other.",
    ),
    "hcas": Key(
        list_of(kinds.HCA, split=words),
        "The RDMA devices for training, where `[]` turns RDMA off. By default orch discovers them.",
    ),
    "gid_index": Key(whole_number(0, 255), "The GID index for RoCE. By default orch works it out from the GID tables."),
    "nproc_per_node": Key(
        kinds.PROCESS_COUNT, "The number of training processes on this node. The default is the job's."
    ),
    "workdir": Key(kinds.PATH, "The folder on this node in which the command runs. The default is the job's."),
    "env": Key(
        kinds.ENVIRONMENT,
        "Environment variables for the command on this node. They are added to the job's, and win over them.",
    ),
    "groups": Key(
        list_of(kinds.GROUP, split=words),
        "The node's groups, for `--limit` and playbooks. They are added to those under `defaults`.",
    ),
    "vars": Key(kinds.VARIABLES, "The node's variables for playbooks. They are added to those under `defaults`."),
    "spare": Key(
        kinds.BOOLEAN,
        "Makes the node stand by, to replace one that is down at the start or fails later. The default is `false`.",
    ),
}

CONTAINER = {
    "image": Key(kinds.IMAGE, "The image to start a container from. Give either this or `name`."),
    "name": Key(kinds.IMAGE, "The name of a running container to enter. Give either this or `image`."),
    "runtime": Key(
        one_of("docker", "podman"),
        "The container engine, `docker` or `podman`. The default is the first of them that works on each node.",
    ),
    "volumes": Key(
        list_of(kinds.PATH),
        "Files and folders to mount, each as `/host/path:/container/path[:options]`. "
        "They are added to those that orch mounts by itself, such as the workdir.",
    ),
    "args": Key(kinds.ARGUMENTS, "More arguments for the container engine. By default there are none."),
    "sudo": Key(
        kinds.BOOLEAN,
        "Runs the container engine through `sudo`, which must not ask for a password. The default is `false`.",
    ),
}

NOTIFY = {
    "url_from": Key(
        kinds.SECRET, "The name of the environment variable that holds the webhook's URL where you run orch."
    ),
}

CHECKPOINTS = {
    "path": Key(
        kinds.CHECKPOINT_PATH,
        "Where the job saves checkpoints, relative to the workdir and with a `*` for the step, "
        "such as `output/checkpoint-*`. It is required, unless the template finds its checkpoints itself.",
    ),
    "done": Key(
        kinds.DONE_FILE,
        "The file that the job writes last, either inside a checkpoint or beside it, such as `../latest`. "
        "By default orch goes by the files of the trainers that it knows, or waits until the writing has stopped.",
    ),
    "keep": Key(
        whole_number(1, 1000),
        "How many of this run's newest checkpoints to keep; orch removes the older ones from every node. "
        "By default it removes none.",
    ),
}

READY = {
    "port": Key(kinds.PORT, "The port at which the service listens on each of its nodes. It is required."),
    "path": Key(kinds.URL_PATH, "An HTTP path that answers once the service is up. By default an open port is enough."),
    "timeout": Key(kinds.TIMEOUT, "How long the service may take to get ready. The default is `20m`."),
}


def _read_container(item: Item, key: str) -> Settings:
    if isinstance(item.value, str):
        raise item.mistake(f"{key} must be `key: value` lines", "Write `container: {image: IMAGE}`.")
    settings = read(item, CONTAINER, key)
    if "image" in settings and "name" in settings:
        raise item.mistake("container has both image and name", "Keep image to start one, or name to enter one.")
    return settings


def _read_notify(item: Item, key: str) -> Settings:
    if isinstance(item.value, str):  # it may be the URL, which no error must repeat
        fix = "Write `notify: {url_from: HOOK_URL}`, and export HOOK_URL where orch runs."
        raise item.mistake(f"{key} takes the name of a variable that holds the URL", fix)
    return read(item, NOTIFY, key)


def _read_checkpoints(item: Item, key: str) -> Settings:
    if isinstance(item.value, str):
        return {"path": kinds.CHECKPOINT_PATH.read(item, key)}
    return read(item, CHECKPOINTS, key)


def _read_ready(item: Item, key: str) -> Settings:
    item.mapping(key, "Write `ready: {port: 8000}`.")
    return read(item, READY, key)


_CONTAINER = Kind(_read_container, schema_of(CONTAINER))
_CHECKPOINTS = Kind(_read_checkpoints, {"anyOf": [kinds.PATH.schema, schema_of(CHECKPOINTS)]})

ROLE = {
    "nodes": Key(
        list_of(kinds.PATH),
        "The role's nodes, as names, ranges or groups; roles may share a node. "
        "A role with neither this nor `nnodes` gets the rest.",
    ),
    "nnodes": Key(whole_number(1, 100_000), "How many of the nodes that no role names to take."),
    "gpus": Key(
        kinds.ROLE_GPUS,
        "How many GPUs to take on each node, or which; `0` is none. "
        "The default is the job's, or all that other roles leave.",
    ),
    "command": Key(kinds.COMMAND, "As the job's. A role with neither this nor `template` runs the job's."),
    "template": Key(kinds.PATH, "As the job's."),
    "params": Key(kinds.PARAMETERS, "Added to those of the job's that the template takes."),
    "setup": Key(kinds.SHELL_TEXT, "Replaces the job's."),
    "env": Key(kinds.ENVIRONMENT, "Added to the job's and the node's, and wins over them."),
    "nproc_per_node": Key(kinds.PROCESS_COUNT, "Replaces the job's and the node's."),
    "container": Key(_CONTAINER, "Replaces the job's, key by key."),
    "checkpoints": Key(_CHECKPOINTS, "As the job's. Put it here to say which role saves them."),
    "ready": Key(
        Kind(_read_ready, schema_of(READY)), "Makes the role a service, which runs until the other roles have ended."
    ),
    "needs": Key(list_of(kinds.ROLE_NAME, split=words), "The services that must be ready before this role starts."),
}


def _read_roles(item: Item, key: str) -> Settings:
    roles = {}
    with Mistakes() as mistakes:
        for name, role in item.mapping(key, "Write each role's name as a key, as in `trainer:`.").items():
            with mistakes.noted():
                kinds.ROLE_NAME.read(role.with_value(name), "the name of a role")
                roles[name] = read(role, ROLE, f"role {quoted(name)}")
                if roles[name].get("nodes") == ():
                    raise role.mistake(f"the nodes of {name} are an empty list", "Name some, or leave `nodes` out.")
                if "nodes" in roles[name] and "nnodes" in roles[name]:
                    raise role.mistake(f"{name} has both nodes and nnodes", "Keep one of the two.")
    return roles


JOB = {
    "name": Key(
        kinds.JOB_NAME,
        "The name of the job's runs, in up to 64 letters, digits, `_`, `.` and `-`. "
        "The default is the name of the template or of the script, or else `job`.",
    ),
    "command": Key(
        kinds.COMMAND,
        "What every node runs: text runs in bash with `pipefail`, and a list of words arrives untouched. "
        "With a template, it holds the template's extra arguments.",
    ),
    "template": Key(
        kinds.PATH,
        "The name or path of a job template, which then makes the command. By default `command` runs as written.",
    ),
    "params": Key(kinds.PARAMETERS, "The template's parameters. `orch templates NAME` lists them with their defaults."),
    "setup": Key(
        kinds.SHELL_TEXT,
        "Shell text that runs before the command and in the same shell, such as `source ~/venv/bin/activate`. "
        "By default there is none.",
    ),
    "nproc_per_node": Key(
        kinds.PROCESS_COUNT,
        "The number of training processes on each node. The default is one for each GPU, or one where there is none.",
    ),
    "workdir": Key(
        kinds.PATH,
        "The folder in which the command runs; `{run}` and `{name}` in it stand for the run and the job's name. "
        "The default, where a relative path also starts, is the login's home, or on a `local` node "
        "the inventory's folder.",
    ),
    "env": Key(
        kinds.ENVIRONMENT,
        "Environment variables for the command, which are stored with the run. "
        "Values are literal text, so extend `PATH` in `setup`.",
    ),
    "secrets": Key(
        list_of(kinds.SECRET, split=words),
        "The names of environment variables to pass to the job from where you run orch. "
        "Their values are not stored, and are masked in the output.",
    ),
    "sync": Key(
        list_of(kinds.PATH),
        "Files and folders to copy into the workdir, relative to this file; a last `/` copies a folder's contents, "
        "as in rsync. By default nothing is copied.",
    ),
    "container": Key(
        _CONTAINER,
        "The container to run the command in. By default the command runs directly on the node.",
    ),
    "requirements": Key(
        kinds.PATH,
        "A pip requirements file, relative to this file, for which each node builds and keeps a venv. "
        "By default orch installs nothing.",
    ),
    "gpus": Key(
        kinds.GPUS,
        "How many free GPUs to take on each node, or a list of their indexes. The default is all of them.",
    ),
    "nnodes": Key(
        whole_number(1, 100_000),
        "How many nodes to take from those that are free; of the rest, as many as `restarts` stand by as spares, "
        "or else one that is marked `spare`. The default is every node that is not a spare.",
    ),
    "roles": Key(
        Kind(_read_roles, {"type": ["object", "null"], "additionalProperties": schema_of(ROLE)}),
        "Several programs that run together, by name, each on its own nodes or GPUs. By default there is one, `main`.",
    ),
    "master_addr": Key(
        kinds.HOST, "The address at which the ranks meet. The default is rank 0's address on the job's network."
    ),
    "master_port": Key(
        kinds.PORT, "The port at which the ranks meet. The default is the first port from 29500 that is free on rank 0."
    ),
    "restarts": Key(
        whole_number(0, 1_000_000), "How many times to start the job again after a failure. The default is 0."
    ),
    "checkpoints": Key(
        _CHECKPOINTS,
        "Where the job saves checkpoints, as a path or as `path`, `done` and `keep`: orch copies each to another "
        "node, and gives the job the newest as `ORCH_CHECKPOINT`. By default only the training templates do this.",
    ),
    "time_limit": Key(
        kinds.TIMEOUT,
        "Stops the run once it has run for this long, counted over all automatic restarts. The default is `off`.",
    ),
    "hang_timeout": Key(
        kinds.TIMEOUT, "Stops the job when no node has printed anything for this long. The default is `off`."
    ),
    "collective_timeout": Key(
        kinds.TIMEOUT,
        "Stops the job when ranks have waited this long for another rank in a collective. The default is `off`.",
    ),
    "on_nan": Key(
        one_of("warn", "stop", "rollback"),
        "What follows a loss that stays NaN or infinite for five logged steps: `warn` (the default), `stop`, or "
        "`rollback` to the last checkpoint from before.",
    ),
    "notify": Key(
        Kind(_read_notify, schema_of(NOTIFY)),
        "A webhook to post to on events such as a failure, a restart, a stall and the end of the run. "
        "By default nothing is posted.",
    ),
    "peer_timeout": Key(
        kinds.TIMEOUT,
        "Stops the job when a node has been lost for this long, unless the others still print and no restart is left. "
        "The default is `5m`.",
    ),
    "stop_grace": Key(
        kinds.DURATION,
        "How long a stopped job has to save, between TERM and KILL. The default is `35s`, or the template's.",
    ),
}
