"""Works out a template for one node: its values, its checks and its command. No I/O."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.inventory.mistakes import Mistakes
from orchestrator.plan.model import NodePlan, Plan
from orchestrator.templates.expressions import Expression, ShellWord, as_shell, as_text
from orchestrator.templates.request import TemplateRequest, canonical
from orchestrator.templates.template import PLAN_NAMES

_FOLDER = '"$orch_files"'


class Advice(NamedTuple):
    message: str
    fix: str


class _NeedsPlan(Exception):
    pass


def plan_values(plan: Plan, node: NodePlan, attempt: int) -> dict[str, Any]:
    shown = {"node": node, "nodes": plan.nodes, "world_size": plan.world_size, "gpu_vendor": plan.nodes[0].gpu_vendor}
    return {**shown, "attempt": attempt, "checkpoint": None}


def _write(target: str, text: str) -> str:
    end = "END"
    while end in text:
        end += "_"
    return "\n".join([f"cat >{target} <<'{end}' || exit", text.removesuffix("\n"), end])


class TemplateScope:
    """The names that a template may use, each worked out when it is first needed."""

    def __init__(self, request: TemplateRequest, known: Mapping[str, Any]) -> None:
        self._request, self._template = request, request.template
        self._open: list[str] = []
        self._values: dict[str, Any] = {
            "template": request.template.name,
            "given": request.given,
            "extra": request.extra,
            "args": request.args,
            "file": self._file,
            **request.given,
            **known,
        }

    def get(self, name: str) -> Any:
        if name not in self._values:
            if name in self._open:
                circle = " -> ".join([*self._open[self._open.index(name) :], name])
                raise InputError(f"{self._template.path}: {name} depends on itself: {circle}", "Correct the template.")
            self._open.append(name)
            try:
                self._values[name] = self._work_out(name)
            finally:
                self._open.pop()
        return self._values[name]

    def env(self) -> dict[str, str]:
        values = {}
        for name, expression in self._template.env.items():
            try:
                values[name] = expression.evaluate(self.get)
            except _NeedsPlan:
                fix = "The plan is made from `env`, so use only parameters here."
                raise expression.item.mistake(f"{name} depends on the plan", fix) from None
        return {name: as_text(value) for name, value in values.items() if value is not None}

    def check(self) -> list[Advice]:
        """Raises for what is required, and returns the warnings. Checks that need a plan wait for one."""
        warnings = []
        with Mistakes() as mistakes:
            for check in self._template.checks:
                with suppress(_NeedsPlan), mistakes.noted():
                    if not check.condition.evaluate(self.get):
                        message = f"{self._template.name}: {self._text(check.message)}"
                        if check.required:
                            raise InputError(message, self._text(check.fix))
                        warnings.append(Advice(message, self._text(check.fix)))
        return warnings

    def command(self) -> str:
        """Shell text. It writes the template's files itself, so they exist wherever it runs and go when it ends."""
        lines = [_write(self._file(name), self._text(file)) for name, file in self._template.files.items()]
        if lines:
            lines[:0] = ["orch_files=$(mktemp -d) || exit", f"trap 'rm -rf {_FOLDER}' EXIT"]
        return "\n".join([*lines, self._text(self._template.command)])

    def _work_out(self, name: str) -> Any:
        if name in PLAN_NAMES:
            raise _NeedsPlan
        if name in self._template.probes:
            self.get("nodes")  # it needs a plan
            return []
        if name == "flags":
            return [*self._flag_words(), *self._arguments()]
        if name not in self._template.params:
            return self._template.vars[name].evaluate(self.get)
        param = self._template.params[name]
        if not isinstance(param.default, Expression):
            return param.default
        value = param.default.evaluate(self.get)
        # Unchecked, so that a check can explain the values that it came from.
        return value if param.type == "int" and isinstance(value, int) else param.read(value, f"params.{name}")

    def _resume_flags(self) -> dict[str, Any]:
        wanted = self._template.resume_flags if self.get("checkpoint") else {}
        values = {flag: expression.evaluate(self.get) for flag, expression in wanted.items()}
        return {flag: value for flag, value in values.items() if value is not None}

    def _flag_words(self) -> Iterator[Any]:
        flags = {param.flag: self.get(name) for name, param in self._template.params.items() if param.flag}
        flags |= {flag: expression.evaluate(self.get) for flag, expression in self._template.flags.items()}
        flags = {flag: value for flag, value in flags.items() if canonical(flag) not in self._request.extra}
        for flag, value in (flags | self._resume_flags()).items():
            if value is not None and value != []:
                dashed = isinstance(value, str) and value.startswith("-")  # or it would be read as a flag
                yield f"{flag}={value}" if dashed else [flag, value]

    def _arguments(self) -> Iterator[str]:
        """The extra arguments, but for those that would undo a resume."""
        overruled, keep = set(map(canonical, self._resume_flags())), True
        for word in self._request.args:
            if word.startswith("--"):
                keep = canonical(word.partition("=")[0]) not in overruled
            if keep:
                yield word

    def _text(self, piece: Expression | str) -> str:
        return piece if isinstance(piece, str) else as_text(piece.evaluate(self.get))

    @staticmethod
    def _file(name: str = "") -> ShellWord:
        return ShellWord(f"{_FOLDER}/{as_shell(name)}" if name else _FOLDER)
