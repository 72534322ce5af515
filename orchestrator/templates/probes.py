"""Runs a template's `probes` on every node, where the job will run."""

from collections.abc import Mapping
from dataclasses import replace

from orchestrator.events import QUIET
from orchestrator.inventory.model import Job
from orchestrator.remote.commands import Running, job_environment
from orchestrator.remote.fleet import Fleet
from orchestrator.remote.session import Session
from orchestrator.templates.render import TemplateScope
from orchestrator.templates.template import Template

_TIMEOUT = 120


def answers(fleet: Fleet, job: Job, template: Template, scopes: Mapping[str, TemplateScope]) -> dict[str, list[str]]:
    """Each probe's first line from every node that printed one. A probe that fails refuses nothing."""
    bare = replace(job, setup=None, secrets=(), packages=None)

    def ask(session: Session) -> dict[str, str]:
        texts = {name: probe.evaluate(scopes[session.name].get) for name, probe in template.probes.items()}
        script = "\n".join(f"printf '%s %s\\n' {name} \"$( ({text}\n) | head -n 1)\"" for name, text in texts.items())
        for workdir in dict.fromkeys([session.node.workdir, None]):  # before the first sync there may be no workdir
            environment = job_environment(replace(session.node, workdir=workdir), bare)
            done = Running(session, script, environment, timeout=_TIMEOUT).wait()
            if not done.code:
                break
        return {name: line for name, _, line in (line.partition(" ") for line in done.stdout.split("\n"))}

    said = fleet.each(ask, QUIET).results if template.probes else {}
    return {name: [lines[name] for lines in said.values() if lines.get(name)] for name in template.probes}
