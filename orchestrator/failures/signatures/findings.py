"""What orch concludes from exit codes, states and several lines together."""

from orchestrator.failures.signatures.model import finding

# What a signal from outside means, by its sender (`launchers.Sender`). A terminal's two signals are among the findings.
BY_SENDER = {
    "slurm": finding(
        "terminated",
        "the job was cancelled through Slurm (scancel)",
        "The log shows no fault of the job's. `sacct -j JOB -o State%30` gives the user who cancelled it.",
    ),
    "slurm-requeue": finding(
        "terminated",
        "Slurm cancelled the job to requeue it",
        "It starts again by itself, so let it resume from a checkpoint. `sacct -D -j JOB` shows each start.",
    ),
    "scheduler": finding(
        "terminated",
        "the job was cancelled through its scheduler",
        "The line shown gives the reason, and the scheduler's records have more: `bhist -l JOB`, or `qstat -xf JOB`.",
    ),
    "ray": finding(
        "terminated",
        "the job was stopped through Ray (`ray job stop`, or its dashboard)",
        "The log shows no fault of the job's. `ray job status JOB` has what Ray knows.",
    ),
    "launcher": finding(
        "terminated",
        "stopped by its launcher with {line}, because another process of the job had ended",
        "The cause is in the output of the process that ended first, which may be on another node.",
    ),
}

FINDINGS = (
    finding("python-exception", "{line}", "Start at the line shown; the log has the whole traceback."),
    finding(
        "killed",
        "killed by SIGKILL, from outside or because the host ran out of memory",
        "Look for the OOM killer in `dmesg -T` on the node. If it is there, use fewer data loader workers or offload "
        "less to the CPU.",
    ),
    finding(
        "crashed",
        "crashed with SIGBUS, most often because /dev/shm is too small",
        "Enlarge it (for a container, `--ipc host` or `--shm-size`). If it has room, a mapped file was cut short or "
        "its disk failed.",
        signal="SIGBUS",
    ),
    finding(
        "crashed",
        "crashed with SIGILL: a library was built for instructions that this CPU lacks",
        "Rebuild compiled extensions on this node, and clear their cache (~/.cache/torch_extensions).",
        signal="SIGILL",
    ),
    finding(
        "crashed",
        "crashed with SIGFPE: compiled code divided an integer by zero",
        "On an H20, an old cuBLAS does that: upgrade nvidia-cublas-cu12 or torch. Otherwise look for an empty tensor; "
        "`--set env.PYTHONFAULTHANDLER=1` shows the Python line.",
        signal="SIGFPE",
    ),
    finding(
        "crashed",
        "crashed with {line}",
        "Compiled code gave up. A broken heap points at libraries that conflict, and an abort at exit at a thread that "
        "still ran. `--set env.PYTHONFAULTHANDLER=1` shows the Python line; read `dmesg -T` on the node too.",
        signal="SIGABRT",
    ),
    finding(
        "crashed",
        "crashed with {line}",
        "Run again with `--set env.PYTHONFAULTHANDLER=1` to see the Python line, and read `dmesg -T` on the node.",
    ),
    finding(
        "broken-pipe",
        "a program wrote to a pipe whose reader had ended (SIGPIPE)",
        "The command runs with pipefail, so `| head` or `| grep -q` can fail it. Start it with `set +o pipefail;`.",
    ),
    finding(
        "terminated",
        "stopped by SIGHUP: its terminal closed",
        "torchrun passes SIGHUP on even under nohup. Start it in tmux, with setsid, or with `orch up`.",
        signal="SIGHUP",
    ),
    finding(
        "terminated",
        "interrupted by SIGINT, as from Ctrl-C in its terminal",
        "The log shows no fault of the job's. If it had hung, `orch stacks` shows where the next time.",
        signal="SIGINT",
    ),
    finding(
        "terminated",
        "stopped by SIGXCPU: it reached its limit on CPU time",
        "Raise the limit (`ulimit -t`). A login node often sets one, so run the job on a compute node.",
        signal="SIGXCPU",
    ),
    finding(
        "terminated",
        "stopped by SIGXFSZ: a file reached the limit on its size",
        "Raise the limit (`ulimit -f`), or write smaller files.",
        signal="SIGXFSZ",
    ),
    finding(
        "terminated",
        "stopped from outside by {line}",
        "Find what sent the signal: a person, a shutdown, a time limit or logind.",
    ),
    finding(
        "command-not-found",
        "a command was not found",
        "Install it on this node, or put it on the PATH with `setup`.",
    ),
    finding("unknown", "{line}; orch does not know this failure", "Read this node's log."),
    finding(
        "node-lost",
        "the node was lost: it is down or cut off, or its supervisor was killed",
        "Check the node and its network; once it is back and the run has ended, `orch down` cleans it. "
        "With `restarts` and a `spare`, a run goes on without it.",
    ),
    finding(
        "left-early",
        "finished with exit code 0 while the others still needed it",
        "Give every rank the same number of steps, and check that the script does not hide a failure's exit code.",
    ),
    finding(
        "hang",
        "{line}",
        "Look at that line for slow or blocked work, or a collective that only some ranks reach. "
        "If the pause is normal, raise `hang_timeout`.",
    ),
    finding(
        "never-formed",
        "the nodes never formed one job: each trained alone",
        "Start the script with torchrun, without `--standalone`. LLaMA-Factory needs FORCE_TORCHRUN=1, and "
        "accelerate needs `--multi_gpu` with the machine flags.",
    ),
    finding(
        "sockets",
        "RDMA was planned, but the collective library uses TCP sockets",
        "`orch doctor` checks that the job's verbs library opens the HCAs. Look for NCCL_IB_DISABLE and NCCL_NET too.",
    ),
)
