"""The job, from its layers: the inventory's `job:`, a `--job` file, then the command line."""

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.inventory import folding, keys, kinds, yamlfile
from orchestrator.inventory.keys import Settings
from orchestrator.inventory.mistakes import Mistakes, lookalike, quoted
from orchestrator.inventory.model import CheckpointPattern, Container, Job, Notify
from orchestrator.inventory.yamlfile import Item
from orchestrator.node.secrets import looks_like_token
from orchestrator.shell_text import words_of

PER_NODE = ("workdir", "env", "nproc_per_node")
_TYPED_WORDS = "--"  # tags the words after `--`, where a single one is shell text
_LISTS = ("command", "gpus", "secrets", "sync", "container.volumes", "container.args")


class Layer(NamedTuple):
    item: Item
    folder: str  # where its relative paths start
    cleared: tuple[str, ...] = ()  # dotted keys that it takes away from the layers below


class Resolved(NamedTuple):
    job: Job
    below_nodes: Settings  # the PER_NODE keys from files, which a node overrides
    above_nodes: Settings  # and from the command line, which overrides a node


def file_layer(path: str) -> Layer:
    """A job file holds the job's keys, bare or under `job:`."""
    root = yamlfile.read(path)
    sections = root.mapping("a job file")
    if "job" in sections:
        for name in sections.keys() - {"job", "nodes", "defaults"}:
            if not name.startswith("x-"):
                raise keys.unknown(sections[name], name, {"job": None}, "the job file")
    job = sections.get("job", root)
    if not keys.read(job, keys.JOB, "job"):
        raise InputError(f"{path}: this job file sets nothing", "Give it a key such as `command:`, or leave out --job.")
    return Layer(job, os.path.dirname(os.path.abspath(path)))


def command_line_layers(settings: Iterable[str], template: str | None, command: Sequence[str] | None) -> list[Layer]:
    layers = [_layer("template", Item(template, "--template"))] if template else []
    with Mistakes() as mistakes:
        # A template clears the command below it, so it comes first whatever the order of the flags.
        for setting in sorted(settings, key=lambda setting: not setting.startswith("template=")):
            with mistakes.noted():
                layers.append(_setting_layer(setting))
                keys.read(layers[-1].item, keys.JOB, "the job")
    if command:
        vector = [Item(word, "the command") for word in ([command] if isinstance(command, str) else command)]
        layers.append(_layer("command", Item(vector, "the command", tag=_TYPED_WORDS)))
    return layers


def _layer(key: str, item: Item) -> Layer:
    for name in reversed(key.split(".", 1 if key.startswith("env.") else yamlfile.MAX_DEPTH)):
        item = Item({name: item}, item.file)
    return Layer(item, os.getcwd())


def _setting_layer(setting: str) -> Layer:
    key, equals, text = setting.partition("=")
    key = key.strip().removeprefix("job.")
    if not equals or not all(key.split(".")) or "\0" in setting:
        fix = lookalike(key) or "Write --set KEY=VALUE, as in --set env.A=1."
        raise InputError(f"--set: {quoted(key)} is not KEY=VALUE", fix)
    place = f"--set {key[:60]}"
    if key.partition(".")[0] in keys.NODE.keys() - keys.JOB.keys():
        raise InputError(f"{place}: this is a node's key, and --set takes the job's", "Set it in the inventory.")
    if re.fullmatch(r"[A-Z_][A-Z0-9_]*", key) and key.lower() not in keys.JOB:
        shown = "…" if looks_like_token(key, text) or len(text) > 30 or not text.isprintable() else shlex.quote(text)
        raise InputError(f"{place}: the job has no such key", f"Did you mean `--set env.{key}={shown}`?")
    if not text and not key.startswith(("env.", "params.")):
        return _layer(key, Item("", place, plain=True))._replace(cleared=(key,))
    if key in ("env", "params", "container"):
        example = {"env": "A=1", "params": "model=X", "container": "image=IMAGE"}[key]
        raise InputError(f"{place}: name one of its keys", f"Write --set {key}.{example}.")
    if key in _LISTS and re.fullmatch(r"\[(?!\[? ).*\]", text, re.DOTALL):  # `[ -f x ]` is shell text
        return _layer(key, yamlfile.parse(text, place))
    return _layer(key, Item(text, place))


def resolve(files: list[Layer], command_line: list[Layer], folder: str, earlier: Job | None = None) -> Resolved:
    """The layers go on top of an `earlier` job."""
    base = earlier.base_dir if earlier else files[-1].folder if files else folder
    job = _settings_of(earlier) if earlier else {}
    places: dict[str, Item] = {}
    below: Settings = {}
    above: Settings = {}
    for per_node, layers in ((below, files), (above, command_line)):
        for layer in layers:
            settings = keys.read(layer.item, keys.JOB, "job")
            places.update(layer.item.mapping("job"))
            for key in layer.cleared:
                for target in (job, below, above):
                    _clear(target, key)
            _drop_replaced(job, settings, from_file=layers is files)
            per_node.update(merge(per_node, {key: settings.pop(key) for key in PER_NODE if key in settings}))
            job = merge(job, settings if layer.folder == base else _anchored(settings, layer.folder))
    return Resolved(_build(job, places, base), below, above)


def _settings_of(job: Job) -> Settings:
    blank = {**asdict(Job()), "base_dir": job.base_dir}
    return {key: value for key, value in asdict(job).items() if value != blank[key]}


def merge(below: Settings, above: Settings) -> Settings:
    merged = {**below, **above}
    for key in below.keys() & above.keys():
        if isinstance(below[key], dict) and isinstance(above[key], dict):
            merged[key] = merge(below[key], above[key])
    return merged


def _clear(settings: Settings, dotted: str) -> None:
    section, _, key = dotted.rpartition(".")
    found = settings.get(section) if section else settings
    if isinstance(found, dict):
        found.pop(key, None)


def _drop_replaced(job: Settings, above: Settings, *, from_file: bool) -> None:
    """A template and a plain command exclude each other, as do a container's image and name."""
    if "requirements" in above:
        job.pop("packages", None)
    if "template" in above and above["template"] != job.get("template"):
        job.pop("command", None)
        if "template" in job:
            job.pop("params", None)
    elif from_file and "command" in above and "template" not in above:
        job.pop("template", None)
        job.pop("params", None)
    for given, other in (("image", "name"), ("name", "image")):
        if given in above.get("container", ()):
            _clear(job, f"container.{other}")


def _anchored(settings: Settings, folder: str) -> Settings:
    """Paths from a layer that starts elsewhere than `Job.base_dir` become absolute."""

    def anchor(path: str) -> str:
        return os.path.join(folder, os.path.expanduser(path))

    if "sync" in settings:
        settings["sync"] = tuple(map(anchor, settings["sync"]))
    if "requirements" in settings:
        settings["requirements"] = anchor(settings["requirements"])
    if re.search(r"/|\.ya?ml$", settings.get("template", "")):
        settings["template"] = anchor(settings["template"])
    return settings


def _build(job: Settings, places: dict[str, Item], folder: str) -> Job:
    command = job.get("command") or None
    if command and "template" in job and "command" in places:
        command = kinds.shell_words(places["command"], "command")
    elif command and "command" in places and places["command"].tag == _TYPED_WORDS and len(command) == 1:
        command = command[0]
    elif isinstance(command, str) and "command" in places and "template" not in job:
        folding.refuse_stranded_flags(places["command"], command)
    container = job.get("container")
    if container and not (container.get("image") or container.get("name")):
        raise places["container"].mistake("container has no image", "Give it an image, or a running container's name.")
    final: dict[str, Any] = {"command": command, "container": Container(**container) if container else None}
    final["notify"] = Notify(**job["notify"]) if job.get("notify") else None
    checkpoints = job.get("checkpoints")
    if checkpoints and not checkpoints.get("path") and (checkpoints.get("done") or not job.get("template")):
        raise places["checkpoints"].mistake("checkpoints has no path", "Add `path: output/checkpoint-*`.")
    final["checkpoints"] = CheckpointPattern(**checkpoints) if checkpoints else None
    return Job(**{"name": _default_name(job.get("template"), command), **job, **final}, base_dir=folder)


def _default_name(template: str | None, command: str | tuple[str, ...] | None) -> str:
    """The template, else the first script or `-m` module in the command."""
    words = words_of(command and command[:2000])
    scripts = (
        word.rpartition(".")[2] if before == "-m" else _stem(word)
        for before, word in zip(["", *words], words, strict=False)
        if re.fullmatch(r"[^\s=]+\.(py|sh)", word)
        and before not in ("source", ".")
        or (before == "-m" and re.fullmatch(r"(?!torch\.distributed\.)[A-Za-z_][\w.]*", word))
    )
    name = _stem(template) if template else next(scripts, "")
    return re.sub(r"[^\w.-]+", "-", name)[:64].strip(".-") or "job"


def _stem(path: str) -> str:
    return re.sub(r"\.(py|sh|ya?ml)$", "", os.path.basename(path.rstrip("/")))
