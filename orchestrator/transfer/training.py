"""What makes a run's training its own: the command, variables, parameters, code and synced data. No I/O."""

from __future__ import annotations

import hashlib
import posixpath
import re
import shlex
from collections.abc import Mapping, Sequence

from orchestrator.inventory.model import Job, Node
from orchestrator.node.checkpoints.manifests import layouts, names, pointers, training_diff
from orchestrator.node.protocol.copying import Training
from orchestrator.node.protocol.series import Series
from orchestrator.node.secrets import looks_like_token

# These say how ranks talk, where logs go, or who the user is, and change no weight.
_HARMLESS = re.compile(
    r"(?i)(NCCL|RCCL|GLOO|UCX|TORCH_NCCL|WANDB)_.*|.*_PROXY|.*_VISIBLE_DEVICES|.*_(TOKEN|API_KEY|PASSWORD)"
    r"|TORCH_DISTRIBUTED_DEBUG|PYTHONUNBUFFERED"
)
_OF_A_TOKENIZER = re.compile(r"(?i)(.*_)?(BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE)_TOKEN")
_LEFT_BY_TOOLS = re.compile(r"orch-[^/]+\.html|nohup\.out")  # the first is what `orch report` writes


def of_job(job: Job, nodes: Sequence[Node], parameters: Training | None) -> Training:
    """Return all but the code. `parameters` are those of a fine-tuning template, with its extra arguments."""
    training = _variables(nodes)
    if job.template:
        texts = [posixpath.basename(job.template), *sorted(job.template_files.values())]
        training[training_diff.TEMPLATE] = _digest(texts)
    if parameters is not None:
        return training | parameters
    training[training_diff.COMMAND] = shlex.join(job.command) if isinstance(job.command, tuple) else job.command or ""
    return training | {name: str(value) for name, value in job.params.items()}


def of_code(synced: Mapping[str, object], folder: str, series: Series) -> Training:
    """`synced` has each file's content by path. Checkpoints among those, in `folder`, are work and not code."""
    start = posixpath.normpath(folder)
    prefix = "" if start == "." else f"{start}/"
    pointer_names = pointers.file_names(series)
    depth = series.pattern.count("/") + 1

    def is_work(path: str) -> bool:
        if _LEFT_BY_TOOLS.fullmatch(path.rpartition("/")[2]):
            return True
        if not path.startswith(prefix):
            return False
        parts = path.removeprefix(prefix).split("/")
        is_ours = parts[0].startswith((names.BACKUP_STORE, names.ASIDE)) or parts[-1] in pointer_names
        is_output = bool(series.layout) and (start != "." or bool(layouts.WEIGHTS.fullmatch(path)))
        return is_ours or is_output or names.fits(series.pattern, "/".join(parts[:depth]))

    return {training_diff.CODE: _digest([(path, synced[path]) for path in sorted(synced) if not is_work(path)])}


def _variables(nodes: Sequence[Node]) -> Training:
    training = {}
    for name in {name for node in nodes for name in node.env}:
        if _HARMLESS.fullmatch(name) and not _OF_A_TOKENIZER.fullmatch(name):
            continue
        values = {node.name: node.env.get(name) for node in nodes}
        if any(value and looks_like_token(name, value) for value in values.values()):
            continue
        if len(set(values.values())) == 1:
            training[training_diff.ENV + name] = nodes[0].env[name]
        else:
            training |= {
                f"{training_diff.ENV}{name}{training_diff.ON_NODE}{node}": each or "" for node, each in values.items()
            }
    return training


def _digest(value: object) -> str:
    return "sha256:" + hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
