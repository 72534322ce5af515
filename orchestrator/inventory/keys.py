"""Every key of an inventory, once: files, `--set`, Ansible variables and the JSON Schema all go by these tables.

A table, where pydantic would be usual: every value is read from its source text and line.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.inventory import kinds
from orchestrator.inventory.kinds import Kind, list_of, matching, one_of, whole_number, words
from orchestrator.inventory.mistakes import Mistakes, choose_from, lookalike, quoted
from orchestrator.inventory.yamlfile import Item
from orchestrator.text import suggestion

Settings = dict[str, Any]


class Key(NamedTuple):
    kind: Kind
    help: str


def read(item: Item, table: Mapping[str, Key], what: str) -> Settings:
    """The values of a mapping. A key with no value counts as left out."""
    settings = {}
    with Mistakes() as mistakes:
        for name, value in item.mapping(what).items():
            with mistakes.noted():
                if name not in table:
                    raise unknown(value, name, table, what)
                if not value.is_null or (value.value == "~" and name in ("workdir", "state_dir")):
                    settings[name] = table[name].kind.read(value, name)
    return settings


def unknown(item: Item, name: str, table: Mapping[str, object], what: str) -> InputError:
    meant = _OTHER_WORDS.get(name, name.removeprefix("ansible_"))
    if meant in table:
        fix = f'Did you mean "{meant}"?'
    elif "pass" in name:
        fix = "orch keeps no passwords: use a key, or --ask-pass."
    elif name in NODE or name in JOB:
        fix = "It belongs under `job:`." if name in JOB else "It belongs under a node, or under `defaults:`."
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
    properties = {name: {"description": key.help, **key.kind.schema} for name, key in table.items()}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


_OTHER_WORDS = {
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
_USER = matching(r"[^\s-][^\s:]*", "a login name", "Write it as ubuntu.")
_JUMP = matching(r"[^\s,-][^\s,]*(, ?[^\s,-][^\s,]*)*", "[user@]host[:port]", "Part a chain of hosts with commas.")
_HCA = matching(r"\w[\w.:-]*", "names of RDMA devices", "Write [mlx5_0, mlx5_1], or [] to turn RDMA off.")
_JOB_NAME = matching(r"\w[\w.-]{0,63}", "up to 64 letters, digits, _, . and -", "Write it as llama-sft.")
_IMAGE = matching(r"[^\s-]\S*", "one word", "Write it as in `docker run`.")

_SHARED = {
    "nproc_per_node": Key(whole_number(1, 4096), "Processes on each node. Left out, one for each GPU."),
    "workdir": Key(kinds.PATH, "Where the command runs; {run} and {name} are filled in. Left out, the login's home."),
    "env": Key(kinds.ENVIRONMENT, "Variables for the command. Values keep their source text."),
}
NODE = {
    "host": Key(kinds.HOSTS, "Where SSH connects; a range of them for a range of nodes. Left out, the node's name."),
    "user": Key(_USER, "The SSH login."),
    "port": Key(kinds.PORT, "The SSH port."),
    "key": Key(kinds.PATH, "A private key file, relative to the inventory."),
    "jump": Key(_JUMP, "Jump hosts, as in ProxyJump: [user@]host[:port], with commas for a chain."),
    "connection": Key(one_of("ssh", "openssh", "local"), "ssh is built in; openssh runs the system's ssh."),
    "python": Key(kinds.PATH, "Python 3.8 or later on the node, for orch's helper. Left out, it is sought."),
    "state_dir": Key(kinds.PATH, "Where orch keeps logs and state on the node."),
    "nic": Key(list_of(kinds.NIC, words), "A NIC's name, a CIDR or a list of them. Left out, it is discovered."),
    "hcas": Key(list_of(_HCA, words), "RDMA devices. Left out, they are discovered; [] turns RDMA off."),
    "gid_index": Key(whole_number(0, 255), "The RoCE GID index. Left out, it is worked out."),
    **_SHARED,
    "groups": Key(list_of(kinds.GROUP, words), "Names for --limit and for playbooks."),
    "vars": Key(kinds.VARIABLES, "Variables for playbooks."),
    "spare": Key(kinds.BOOLEAN, "Stands by, to replace a failed node at a restart."),
}
CONTAINER = {
    "image": Key(_IMAGE, "Start a container from this image."),
    "name": Key(_IMAGE, "Enter this running container, in place of an image."),
    "runtime": Key(one_of("docker", "podman"), "Left out, whichever works."),
    "volumes": Key(list_of(kinds.PATH), "Mounts, as /host/path:/container/path[:options]."),
    "args": Key(kinds.ARGUMENTS, "More arguments for the runtime."),
    "sudo": Key(kinds.BOOLEAN, "Run the runtime through `sudo -n`."),
}


def _container(item: Item, key: str) -> Settings:
    if isinstance(item.value, str):
        raise item.mistake(f"{key} must be `key: value` lines", "Write `container: {image: IMAGE}`.")
    settings = read(item, CONTAINER, key)
    if "image" in settings and "name" in settings:
        raise item.mistake("container has both image and name", "Keep image to start one, or name to enter one.")
    return settings


NOTIFY = {"url_from": Key(kinds.SECRET, "The variable, on the controller, that holds the webhook's URL.")}


def _notify(item: Item, key: str) -> Settings:
    if isinstance(item.value, str):  # it may be the URL, which no error must repeat
        fix = "Write `notify: {url_from: HOOK_URL}`, and export HOOK_URL where orch runs."
        raise item.mistake(f"{key} takes the name of a variable that holds the URL", fix)
    return read(item, NOTIFY, key)


def _pattern(item: Item, key: str) -> str:
    path = str(kinds.PATH.read(item, key)).rstrip("/")
    fix = "Write it as output/checkpoint-*, where the * stands for the step."
    if "*" not in path or "**" in path:
        raise item.mistake(f"checkpoints must have a single * for the step in its path: {quoted(path)}", fix)
    parts = path[path.rfind("/", 0, path.index("*")) + 1 :].split("/")
    if any(not part or part.startswith(".") for part in parts):
        raise item.mistake(f"checkpoints cannot have a hidden or empty name from the first * on: {quoted(path)}", fix)
    return path


def _done(item: Item, key: str) -> str:
    name = str(kinds.PATH.read(item, key)).removeprefix("./")
    parts = name.removeprefix("../").split("/")
    if "*" in name or any(part in ("", ".", "..") for part in parts) or (name.startswith("../") and parts[1:]):
        fix = "Write it as trainer_state.json, or as ../latest."
        raise kinds.wrong(item, key, "the name of one file inside a checkpoint or beside it", fix)
    return name


CHECKPOINTS = {
    "path": Key(Kind(_pattern, kinds.PATH.schema), "Where the job saves them, from the workdir: output/checkpoint-*."),
    "done": Key(Kind(_done, kinds.PATH.schema), "The file that is written last, inside a checkpoint or as ../latest."),
    "keep": Key(whole_number(1, 1000), "Remove all but so many of this run's checkpoints, from every node."),
}


def _checkpoints(item: Item, key: str) -> Settings:
    return {"path": _pattern(item, key)} if isinstance(item.value, str) else read(item, CHECKPOINTS, key)


_GPU_COUNT, _GPU_INDEXES = whole_number(1, 128), list_of(whole_number(0, 127), words)


def _gpus(item: Item, key: str) -> int | tuple[int, ...]:
    if isinstance(item.value, str) and "," not in item.value:
        if item.value.strip() == "0":
            raise item.mistake("gpus: 0 would be no GPU at all", "Write a count, or [0] for the first GPU.")
        return int(_GPU_COUNT.read(item, key))
    indexes = tuple(sorted(_GPU_INDEXES.read(item, key)))
    if not indexes or len(set(indexes)) < len(indexes):
        raise item.mistake("gpus must list each GPU once", "Write a count such as 2, or indexes such as [0, 1].")
    return indexes


JOB = {
    "name": Key(_JOB_NAME, "Names the job's runs. Left out, the template or the script."),
    "command": Key(kinds.COMMAND, "Shell text, or a list of words. With a template, its extra arguments."),
    "template": Key(kinds.PATH, "A job template's name or path."),
    "params": Key(kinds.PARAMETERS, "The template's parameters."),
    "setup": Key(kinds.SHELL_TEXT, "Shell text that runs before the command, in the same shell."),
    **_SHARED,
    "secrets": Key(list_of(kinds.SECRET, words), "Names of variables to take from the controller's environment."),
    "sync": Key(list_of(kinds.PATH), "Paths to copy into workdir, relative to this file; a last / as in rsync."),
    "container": Key(Kind(_container, schema_of(CONTAINER)), "Run the command in a container."),
    "requirements": Key(kinds.PATH, "A pip requirements file, relative to this file. Each node keeps a venv for it."),
    "gpus": Key(
        Kind(_gpus, {"anyOf": [_GPU_COUNT.schema, {"type": "string"}, _GPU_INDEXES.schema["anyOf"][1]]}),
        "On each node: how many free GPUs to take, or a list of indexes. Left out, all.",
    ),
    "nnodes": Key(whole_number(1, 100_000), "Take any this many free nodes; the rest are spares. Left out, all."),
    "master_addr": Key(kinds.HOST, "Left out, rank 0's address on the proved network."),
    "master_port": Key(kinds.PORT, "Left out, a free port."),
    "restarts": Key(whole_number(0, 1_000_000), "How often to start again after a failure. Default: 0."),
    "checkpoints": Key(
        Kind(_checkpoints, {"anyOf": [kinds.PATH.schema, schema_of(CHECKPOINTS)]}),
        "Keep a copy of each on another node, and give the job the newest as ORCH_CHECKPOINT.",
    ),
    "time_limit": Key(kinds.TIMEOUT, "Stop after running this long, over all automatic restarts. Default: off."),
    "hang_timeout": Key(kinds.TIMEOUT, "Stop after this long with no output from any node. Default: off."),
    "collective_timeout": Key(kinds.TIMEOUT, "Stop when ranks have waited this long for another. Default: off."),
    "notify": Key(Kind(_notify, schema_of(NOTIFY)), "Post to a webhook on a failure, a restart, a stall and the end."),
    "peer_timeout": Key(kinds.TIMEOUT, "Stop after this long with a node lost and no output. Default: 5m."),
    "stop_grace": Key(kinds.DURATION, "Time between TERM and KILL. Default: 35s."),
}
