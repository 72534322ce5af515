"""`orch exec`: one command on every node."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated

import typer

from orchestrator.cli import options, times
from orchestrator.cli.views import console
from orchestrator.cli.views import exec as exec_view
from orchestrator.errors import InputError, NotReady
from orchestrator.inventory import roles, workdir
from orchestrator.inventory.load import load
from orchestrator.inventory.requirements import with_packages
from orchestrator.remote.commands import secret_values
from orchestrator.remote.connector import Connector
from orchestrator.remote.fleet import Fleet
from orchestrator.run.commands import execute
from orchestrator.run.contact import code
from orchestrator.text import count
from orchestrator.transfer import walk

TAKES_TRAILING_WORDS = True
_JOB = "The job's environment"
_SUDO = "Another user"


def command(
    context: typer.Context,
    inventory: options.InventoryArgument = None,
    inventory_option: options.InventoryOption = None,
    limit: options.Limit = None,
    stream: Annotated[bool, typer.Option("--stream", help="Show lines as they come, with the node's name.")] = False,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="Stop the command after 90s, 10m, 2h.")] = "off",
    as_json: options.Json = False,
    in_job: Annotated[
        bool,
        typer.Option("--in-job", help="With the job's workdir, variables, setup and container.", rich_help_panel=_JOB),
    ] = False,
    sync: Annotated[bool, typer.Option("--sync", help="Copy the job's files first.", rich_help_panel=_JOB)] = False,
    share: Annotated[bool, typer.Option("--share", help="Sync even under a live run.", rich_help_panel=_JOB)] = False,
    job_file: options.JobFile = None,
    settings: options.Settings = None,
    no_probe: options.NoProbe = False,
    become: Annotated[bool, typer.Option("--become", "-b", help="As root, by sudo.", rich_help_panel=_SUDO)] = False,
    become_user: Annotated[
        str | None, typer.Option(metavar="USER", help="As this user, by sudo.", rich_help_panel=_SUDO)
    ] = None,
    ask_become_pass: Annotated[
        bool, typer.Option("--ask-become-pass", "-K", help="Ask for sudo's password.", rich_help_panel=_SUDO)
    ] = False,
    accept_new: options.AcceptNew = False,
    ask_pass: options.AskPass = False,
) -> None:
    """Run a command on every node. Nodes with the same answer are shown once.

    One word after `--` is shell text; several words reach the program untouched.

    \b
    Examples:
      orch exec -- uptime
      orch exec -l gpu01,gpu02 -- 'dmesg | tail -3'
      orch exec --become --stream -- apt-get install -y htop
      orch exec --in-job -- python -c 'import torch; print(torch.__version__)'
    """
    words = options.trailing_words(context)
    seconds = _seconds(timeout)
    if not any(word.strip() for word in words):
        raise InputError("no command was given", "Put it after `--`: orch exec -- uptime")
    if stream and as_json:
        raise InputError("--stream and --json cannot be combined", "Leave one out.")
    if (job_file or settings) and not (in_job or sync):
        raise InputError("--job and --set describe the job, and this command would not use it", "Add --in-job.")
    if ask_become_pass and not (become or become_user):
        raise InputError("--ask-become-pass is for --become", "Add --become.")
    cluster = load(
        options.one_inventory(inventory, inventory_option), limit=limit, job_file=job_file, settings=settings
    )
    cluster = execute.in_latest_folder(cluster) if in_job and not sync else workdir.filled(cluster)
    if in_job:
        cluster = roles.assigned(replace(cluster, job=with_packages(cluster.job)), partly=True)
    nodes = cluster.active if in_job else cluster.nodes
    job = cluster.job
    reporter = console.reporter
    makes_folder = in_job and any(workdir.NO_RUN in (node.workdir or "") for node in nodes)
    for note in cluster.notes:
        reporter.warn(note)
    if in_job:
        secret_values(job)
    if sync:
        walk.check(job)
    access = options.access(accept_new, ask_pass)
    password = options.ask_secret("sudo password: ") if ask_become_pass else None
    lines = exec_view.PrefixedLines([node.name for node in nodes])
    with Connector(access, reporter) as connector:
        connected = connector.try_connect(nodes)
        fleet = Fleet(connected.results.values())
        if in_job and fleet and connected.errors:
            reporter.warn(f"the variables are planned for the {count(len(fleet), 'node')} that can be reached")
        if (sync or makes_folder) and fleet:
            code.sync_without_run(fleet, job, share, reporter)
        execution = execute.Execution(
            words[0] if len(words) == 1 else words,
            execute.job_environments(fleet, job, reporter, probe=not no_probe) if in_job and fleet else None,
            become=execute.Become(become_user or "root", password) if become or become_user else None,
            timeout=seconds,
            on_output=lines.hear if stream else None,
        )
        with nullcontext() if stream else reporter.phase("Running"):
            ran = {result.name: result for result in execution.run(fleet, reporter)}
    results = [ran.get(node.name) or execute.CommandResult.of_error(connected.errors[node.name]) for node in nodes]
    lines.finish()
    if as_json:
        console.show_json({"nodes": [exec_view.to_json(result) for result in results]})
    elif not stream:
        exec_view.show_folded(results)
    if not fleet:
        raise NotReady("no node can be reached", problems=connected.errors.values())
    exec_view.show_summary(results, always=stream)
    raise typer.Exit(130 if execution.interrupted else int(any(result.state != "succeeded" for result in results)))


def _seconds(text: str) -> float | None:
    seconds = None if text == "off" else times.seconds(text, "--timeout")
    if seconds == 0:
        raise InputError("--timeout: 0 would stop the command at once", "Leave it out for no limit.")
    return seconds
