"""Whether two runs do the same training.

A training has a template's parameters under their own names, and the rest under names that no parameter can have.
"""

from __future__ import annotations

import difflib
import re
from contextlib import suppress

from ...protocol.copying import Training

COMMAND = "the command"
CODE = "the code or synced data"
TEMPLATE = "the template"
ENV = "env."
ON_NODE = " on "  # in the name of a variable that differs from node to node
_RATE = re.compile(r"(?i)learning.?rate|(^|[^a-z])lr($|[^a-z])")
_STEP_LIMITS = ("max_steps", "train_iters")
_LIMITS = (*_STEP_LIMITS, "num_train_epochs", "max_epochs")
_LONGEST_QUOTE = 100  # characters of a command
_HARMLESS = re.compile(  # these say where, how often or how fast, and change no weight
    r"output_dir|resume.*|overwrite_.*|(save|log|logging|eval|dataloader|ddp|hub|swanlab|wandb|tensorboard)_.*"
    r"|per_device_eval_.*|(dataset_num_proc|report_to|run_name|gradient_checkpointing|disable_tqdm|use_hf|cpu)"
)
_BATCH_PARTS = ("per_device_train_batch_size", "gradient_accumulation_steps", "micro_batch_size")


def essentials(values: Training) -> dict[str, str]:
    """Return the parameters that change the weights. How a given global batch is cut up does not."""
    parts = _BATCH_PARTS if "global_batch_size" in values else ()
    return {name: value for name, value in values.items() if not _HARMLESS.fullmatch(name) and name not in parts}


def differences(before: Training, now: Training) -> list[str]:
    """Return what differs, in words. The list is empty if the earlier training is not known."""
    return [_describe(name, before, now) for name in _differing(before, now)]


def changed_rates(before: Training, now: Training) -> list[str]:
    """Return the differences that concern the learning rate, in words."""
    found = [_describe(name, before, now) for name in _differing(before, now) if _RATE.search(name)]
    old_flags = _rate_flags(before.get(COMMAND, ""))
    new_flags = _rate_flags(now.get(COMMAND, ""))
    if COMMAND in before and old_flags != new_flags:
        found.append(f"the command had `{old_flags}`, and has `{new_flags}`")
    return found


def _rate_flags(command: str) -> str:
    return " ".join(re.findall(r"(?i)(?<![a-z])-*(?:lr|learning.rate)[ =]\S+", command))


def _differing(before: Training, now: Training) -> list[str]:
    """Return the names whose values differ, among those that both records could have."""
    if not before or before == now:
        return []
    compared = {*before, *now}
    if CODE not in before:  # an earlier release recorded only a template's parameters
        compared = {name for name in compared if " " not in name and not name.startswith(ENV)}
    if CODE not in now:  # a dry run takes no snapshot
        compared.discard(CODE)
    compared -= {name for name in before.keys() ^ now.keys() if name.startswith(ENV) and ON_NODE in name}
    return [
        name
        for name in sorted(compared)
        if not _is_equal(before.get(name), now.get(name)) and not _is_raised(name, before, now)
    ]


def _is_equal(old: str | None, new: str | None) -> bool:
    """True if the values differ at most in white space, or in how a number is written."""
    if old and new and old.split() == new.split():
        return True
    return _number(old) == _number(new)


def _describe(name: str, before: Training, now: Training) -> str:
    if name in (CODE, TEMPLATE):
        return f"{name} has changed"
    if name == COMMAND:
        had, has = _first_edit(before.get(name, "").split(), now.get(name, "").split())
        return f"the command had `{had[:_LONGEST_QUOTE]}`, and has `{has[:_LONGEST_QUOTE]}`"
    return f"{name} was {before.get(name, 'unset')}, and is {now.get(name, 'unset')}"


def _first_edit(old: list[str], new: list[str]) -> tuple[str, str]:
    """Return the first words that differ, from each command, with the word before them (often their flag)."""
    for kind, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(a=old, b=new).get_opcodes():
        if kind != "equal":
            return " ".join(old[max(0, old_start - 1) : old_end]), " ".join(new[max(0, new_start - 1) : new_end])
    return "", ""


def is_finished(step: int, planned_steps: int, before: Training, now: Training) -> bool:
    """Whether a checkpoint at `step`, of a run that meant to make `planned_steps`, leaves nothing to train."""
    for name in _STEP_LIMITS:
        limit = _number(now.get(name))
        if isinstance(limit, float) and limit > 0:
            return step >= limit
    raised = not before or any(_is_raised(name, before, now) for name in _LIMITS)
    return not raised and 0 < planned_steps <= step


def _is_raised(name: str, before: Training, now: Training) -> bool:
    """True for a limit of steps or epochs that has changed, unless it was plainly lowered."""
    old = _number(before.get(name))
    new = _number(now.get(name))
    if name not in _LIMITS or old == new:
        return False
    # One that is set or taken away may be either: the checkpoint's step then says whether anything is left.
    return not (isinstance(old, float) and isinstance(new, float) and 0 < new < old)


def _number(text: str | None) -> float | str | None:
    """Return the text as a number if it is one, and else unchanged."""
    with suppress(ValueError):
        return float(text or "")
    return text
