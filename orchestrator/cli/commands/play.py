from typing import Annotated

import typer

from orchestrator import files
from orchestrator.cli import options
from orchestrator.cli.views import console
from orchestrator.cli.views.play import PlayView
from orchestrator.errors import InputError
from orchestrator.inventory.load import load
from orchestrator.inventory.model import Cluster
from orchestrator.playbook import ansible_line, sources, unread_vars
from orchestrator.playbook.load import Loader
from orchestrator.playbook.model import NOT_SUPPORTED, PlayOptions
from orchestrator.playbook.runner import Runner
from orchestrator.remote.connector import Connector

Tags = list[str] | None


def command(
    playbook: Annotated[
        str | None, typer.Argument(metavar="PLAYBOOK", help="A file, or a shipped name. Left out: list those.")
    ] = None,
    inventory: options.InventoryOption = None,
    limit: options.Limit = None,
    extra_vars: Annotated[
        list[str] | None, typer.Option("--extra-vars", "-e", metavar="VARS", help="key=value, JSON or @file.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", "-C", help="Change nothing; say what would change.")] = False,
    diff: Annotated[bool, typer.Option("--diff", "-D", help="Show how files change.")] = False,
    tags: Annotated[Tags, typer.Option("--tags", "-t", metavar="TAGS", help="Only tasks with these tags.")] = None,
    skip_tags: Annotated[Tags, typer.Option("--skip-tags", metavar="TAGS", help="Not tasks with these tags.")] = None,
    become: Annotated[bool, typer.Option("--become", "-b", help="Run tasks as root, through sudo.")] = False,
    ask_become_pass: Annotated[bool, typer.Option("--ask-become-pass", "-K", help="Ask for sudo's password.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show what successful commands wrote.")] = False,
    as_json: options.Json = False,
    accept_new: options.AcceptNew = False,
    ask_pass: options.AskPass = False,
) -> None:
    """Run a playbook in a small subset of Ansible, over one connection to each node.

    There are no roles, handlers or blocks, and only 16 modules, so most playbooks written for Ansible are refused.
    orch then prints the ansible-playbook line that runs them on the same inventory.

    \b
    Examples:
      orch play
      orch play rocm -K --check --diff
      orch play model -e model=Qwen/Qwen3-8B -e model_hub=modelscope
      orch play site.yml -i hosts.ini --tags limits --limit gpu03
    """
    if playbook is None:
        return _list_shipped(as_json)

    path, loader = sources.playbook(playbook), Loader()
    view = PlayView(verbose=verbose, as_json=as_json, check=check)

    def use_ansible() -> str:
        lists = {"-e": extra_vars, "--tags": tags, "--skip-tags": skip_tags}
        flags = [word for flag, values in lists.items() for value in values or () for word in (flag, value)]
        switches = {"-C": check, "-D": diff, "-b": become, "-K": ask_become_pass, "-k": ask_pass, "-v": verbose}
        switches["--ssh-extra-args=-oStrictHostKeyChecking=accept-new"] = accept_new
        flags += [flag for flag, given in switches.items() if given]
        return ansible_line.advice(path, inventory, limit, flags, loader.vetting.reads("orch_facts"))

    try:
        plays = loader.playbook(path)
        variables = loader.extra_vars(extra_vars or ())
        cluster = _cluster(inventory, limit)
        loader.vetting.finish(cluster.nodes)
        unread_vars.refuse(plays, cluster, loader.vetting, variables)
        for note in cluster.notes:
            console.reporter.warn(note)
        chosen = PlayOptions(check, diff, become, variables, _split(tags), _split(skip_tags), limit)
        runner = Runner(plays, cluster, chosen, view)
    except InputError as error:
        if NOT_SUPPORTED in error.message:
            error.fix = f"{error.fix}\n{use_ansible()}".strip()
        raise
    password = options.ask_secret("sudo password: ") if ask_become_pass else None
    try:
        with Connector(options.access(accept_new, ask_pass), console.reporter) as connector:
            succeeded = runner.run(connector, password)
    finally:
        view.recap(runner.recap)
    if view.met_unsupported:
        console.reporter.note(use_ansible())
    raise typer.Exit(0 if succeeded else 1)


def _cluster(inventory: str | None, limit: str | None) -> Cluster:
    """All of it where that can be read, since `groups` and `hostvars` reach past the limit."""
    try:
        return load(inventory)
    except InputError:
        if limit is None:
            raise
    return load(inventory, limit=limit)


def _split(tags: Tags) -> frozenset[str]:
    return frozenset(tag.strip() for given in tags or () for tag in given.split(",") if tag.strip())


def _list_shipped(as_json: bool) -> None:
    found = [
        {"name": name, "summary": sources.summary(path), "path": str(path)} for name, path in sources.shipped().items()
    ]
    if as_json:
        return console.show_json({"playbooks": found})
    console.show(console.table([(console.paint(one["name"], "bold"), one["summary"]) for one in found]))
    return console.reporter.note(
        f"\nRun one with `orch play NAME`. Their variables are in {files.shipped('playbooks')}."
    )
