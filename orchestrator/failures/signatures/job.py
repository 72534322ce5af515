"""Errors of a job's own code, data and settings, and what its parents and destructors print in their wake."""

from orchestrator.failures.signatures.model import Signature

ECHOES = (
    Signature(
        "stopping",
        "echo",
        (
            r"ChildFailedError",
            r"SignalException",
            r"ProcessRaisedException",
            r"^KeyboardInterrupt",
            r"^SystemExit",
            r"killed by signal: Terminated",
            r"NCCL INFO(?! Call to connect returned)",
            r"NCCL WARN (?:Missing \S*iommu=pt|NUMA auto balancing|.*can lead to)",
            r"NET/OFI (?:aws-ofi-nccl initialization failed|Only EFA provider is supported)",
            r"Cannot use FA version \d is not supported",
            r"Error retrieving safetensors",
            r"Address family not supported by protocol",  # c10d goes on with IPv4
            r"but since the APIs are compatible",  # DeepSpeed accepts this toolkit
            r"df: \S*/\.triton/autotune: ",  # DeepSpeed, on import
            r"pip's dependency resolver does not currently",
            r"Unable to register cu\w+ factory",  # TensorFlow, on import
            r"wandb: (?:Network error|ERROR )",  # if that ends the job, an exception follows
            r"Failed to establish connection to the \S*metrics exporter",  # Ray
            r"Engine core proc \S+ died unexpectedly, shutting down client",  # vLLM, at a normal exit too
            r"pid \d+ died, exit code: -15",  # and so is this
            r"fatal: (?:not a git repository|detected dubious ownership)",  # a logger asks for the commit
            r"cannot find -l(?:aio|cufile)\b",  # DeepSpeed tries out its optional parts
            r"^collect2: error",  # the linker's summary; a build that matters reports its own failure
            r"amdgpu\.ids: No such file",  # only the GPU's marketing name is lost
            r"cannot (?:find name for (?:group|user) ID|set terminal process group)",  # a container's shell
            r"error: (?:Unable to create TMPDIR|Setting TMPDIR to)",  # Slurm goes on with /tmp
            r"Failed to open libibverbs",  # NCCL goes on with sockets
        ),
        "",
        "",
    ),
)

# They read like causes, but an earlier failure brings them about.
AFTER_EFFECTS = (
    Signature(
        "collective-mismatch",
        "symptom",
        (
            r"Tried to allocate (?:more than 1EB|\d{4,}\.\d+ GiB)",
            r"Storage size calculation overflowed",
            r"UnpicklingError",
            r"^EOFError",
        ),
        "a collective gave this rank garbage: the ranks called different collectives, or one timed out",
        "Memory is not short, and no file is damaged. Look for calls that only some ranks make, or make in another "
        "order. `--set env.TORCH_DISTRIBUTED_DEBUG=DETAIL` shows each rank's.",
        within=r"in (?:all_gather|gather|broadcast|scatter|recv)_object",
    ),
    Signature(
        "build-failed",
        "wrapper",
        (r"cannot open shared object file",),
        "an extension is missing, because its build failed in another process: {line}",
        "The compiler's error is in the output of the rank that built it. Clear ~/.cache/torch_extensions, and run "
        "one process to see it.",
        within="_import_module_from_library",
    ),
    Signature(
        "unknown",
        "wrapper",
        (r"Failed to create placement group .* already exists",),
        "Ray ran a task again, and its first attempt's placement group still exists",
        "Find why the first attempt died, in /tmp/ray/session_latest/logs and `dmesg -T`.",
    ),
)

SIGNATURES = (
    Signature(
        "nan-loss",
        "cause",
        (
            r"found (?:NaN|Inf) in local",
            r"returned nan values in its",
            r"Current loss scale already at minimum",
            r"(?:Error|Exception): .*(?:\b[Ll]oss (?:is|became|was) (?i:nan)\b|\b(?i:nan (?:in |detected in )?loss))",
        ),
        "the loss became NaN",
        "Resume from a checkpoint before it with a lower learning rate, bf16 in place of fp16, or gradient clipping. "
        "If it is always the same GPU, check it with `orch doctor --deep`.",
    ),
    Signature(
        "checkpoint-missing",
        "cause",
        (r"Can't find a valid checkpoint at",),
        "the checkpoint is missing or incomplete on this node",
        "Only rank 0 writes a whole checkpoint. Copy it to every node, or keep the output on shared storage.",
    ),
    Signature(
        "checkpoint-missing",
        "cause",
        (r"^AssertionError",),
        "the checkpoint is missing or incomplete on this node",
        "DeepSpeed found none of its files. Check the folder and its `latest` file, and that it was written with "
        "the same ZeRO stage and is on every node.",
        within="in check_ckpt_list",
    ),
    Signature(
        "checkpoint-mismatch",
        "cause",
        (r"Weights only load failed",),
        "torch.load refused a file that holds more than weights",
        "Since torch 2.6, `weights_only` is on by default. Upgrade the library that loads it, or for a file that "
        "you trust set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.",
    ),
    Signature(
        "checkpoint-mismatch",
        "cause",
        (r"checkpoint being loaded used a DP world size of",),
        "the ZeRO checkpoint was written by another number of ranks",
        "Resume with the same number, convert it to a universal checkpoint (`ds_to_universal.py`), or load only its "
        "weights.",
    ),
    Signature(
        "checkpoint-mismatch",
        "cause",
        (
            r"Error\(s\) in loading state_dict for",
            r"loaded state dict (?:contains a parameter group|has a different number)",
        ),
        "the checkpoint does not fit this job: {line}",
        "Resume with the model, settings and number of ranks that wrote it, or convert it, or load only its weights.",
    ),
    Signature(
        "file-damaged",
        "cause",
        (
            r"PytorchStreamReader failed",
            r"Error while deserializing header",
            r"Error: storage has wrong size",
            r"Error: unexpected EOF, expected \d+ more bytes",
            r"UnpicklingError: (?:invalid load key|pickle data was truncated)",
        ),
        "a checkpoint or weights file is corrupt or incomplete: {line}",
        "Its write or download was cut short, or it is a Git LFS pointer. Download it again, or resume from an "
        "earlier checkpoint.",
    ),
    Signature(
        "download",
        "cause",
        (r"GatedRepoError", r"trying to access a gated repo", r"401 Client Error", r"is not a valid model identifier"),
        "a download was refused: the repository is gated, private or misspelt",
        "Check its name or path, ask for access, and give every node the token (HF_TOKEN in `secrets`).",
    ),
    Signature(
        "download",
        "cause",
        (r"429 Client Error",),
        "the server limits the rate of downloads (HTTP 429)",
        "Download once, copy the files to every node, and set HF_HUB_OFFLINE=1.",
    ),
    Signature(
        "download",
        "cause",
        (r"Error: 50[0234] Server Error: .* for url", r"Error: Server error '50[0234] "),
        "the server failed to answer a request: {line}",
        "This usually passes: run again. For a long job, read from a local copy of the files in place of streaming "
        "them.",
    ),
    Signature(
        "download",
        "cause",
        (r"^[\w.]*TimeoutError",),
        "a read from a remote server timed out",
        "Run again, or read from a local copy of the files in place of streaming them.",
        within="fsspec/implementations/http\\.py",
    ),
    Signature(
        "download",
        "cause",
        (
            r"We couldn't connect to 'http",
            r"LocalEntryNotFoundError",
            r"Error.*HTTPSConnectionPool\(host=",
            r"urlopen error",
        ),
        "could not connect for a download: {line}",
        "Check this node's way to the internet (proxy, DNS, HF_ENDPOINT), or download first, copy the files to every "
        "node and set HF_HUB_OFFLINE=1.",
    ),
    Signature(
        "module-missing",
        "cause",
        (r"^ModuleNotFoundError: ", r"python[\d.]*: No module named ", r"PackageNotFoundError: "),
        "{line}",
        "Install it on this node, or activate the right environment with `setup`.",
    ),
    Signature(
        "no-launcher",
        "cause",
        (
            r"^KeyError: '(?:LOCAL_RANK|RANK|WORLD_SIZE)'",
            r"environment variable (?:RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set",
        ),
        "the script needs a rank, and no launcher gave it one",
        "Start it with `torchrun`, in place of `python`.",
    ),
    Signature(
        "bad-arguments",
        "cause",
        (r"error: unrecognized arguments: .*--local[-_]rank",),
        "{line}",
        "The launcher adds that flag. Start the script with torchrun and read LOCAL_RANK, or accept both "
        "`--local-rank` and `--local_rank`.",
    ),
    Signature(
        "bad-arguments",
        "cause",
        (
            r": error: (?:unrecognized arguments|the following arguments are required|argument \S+):",
            r"\.py: error: ",  # argparse, whatever its reason
            r"Some specified arguments are not used by the HfArgumentParser",
            r"^ValueError: remaining_argv: ",
        ),
        "{line}",
        "Correct the command; `orch plan` shows it as it runs. An option that is right may need a newer version.",
    ),
    Signature(
        "bad-settings",
        "cause",
        (r"Check batch related parameters", r"Please correct the following DeepSpeed config values"),
        "DeepSpeed's configuration disagrees with the job: {line}",
        "train_batch_size must be the micro batch times the accumulation steps times the number of ranks. With "
        'Transformers, set such values to "auto".',
    ),
    Signature(
        "bad-settings",
        "cause",
        (r"must be divisible by tensor parallel size", r"Error: world[ _]size .* is not divisible by"),
        "{line}",
        "Choose tensor and pipeline parallel sizes that divide the number of GPUs and of attention heads.",
    ),
    Signature(
        "bad-settings",
        "cause",
        (r"Expandable segments are not compatible with memory pool",),
        "{line}",
        "Take `expandable_segments:True` out of PYTORCH_CUDA_ALLOC_CONF, or turn off vLLM's sleep mode.",
    ),
    Signature(
        "bad-settings",
        "cause",
        (
            r"FlashAttention only supports Ampere",
            r"Bfloat16 is only supported on GPUs",
            r"Your setup doesn't support bf16",
        ),
        "{line}",
        "This GPU is too old for that, or torch does not see it. Use float16, and `sdpa` attention in place of "
        "FlashAttention.",
    ),
    Signature(
        "unschedulable",
        "cause",
        (r"Error: Total available GPUs \S+ is less than total desired", r"Error: The number of required GPUs exceeds"),
        "{line}",
        "See with `ray status` whether every node has joined with its GPUs, and whether another job holds them. "
        "Otherwise ask for fewer.",
    ),
    Signature(
        "launch-failed",
        "symptom",
        (r"srun: error: .*[Ll]aunch (?:for \S+ )?failed", r"srun: error: Unable to (?:create step|allocate resources)"),
        "Slurm could not start the tasks: {line}",
        "Read slurmd's log on the nodes, and compare srun's flags with the allocation. In a container, try another "
        "`--mpi`, such as pmi2.",
    ),
    Signature(
        "bad-settings",
        "cause",
        (r"There are not enough slots available in the system",),
        "mpirun was asked for more ranks than the hosts have slots",
        "Give each host its number of GPUs (`-H host:8`, or `slots=8` in the host file), or lower `-np`.",
    ),
    Signature(
        "unused-parameters",
        "cause",
        (
            r"Expected to have finished reduction in the prior iteration",
            r"LightningModule has parameters that were not used",
        ),
        "some parameters got no gradient, so DDP could not finish the step",
        "Freeze those parameters, or set `find_unused_parameters=True`. TORCH_DISTRIBUTED_DEBUG=DETAIL names them.",
    ),
    Signature(
        "unused-parameters",
        "cause",
        (r"Expected to mark a variable ready only once",),
        "DDP got a parameter's gradient twice in one step, most often from reentrant gradient checkpointing",
        "Checkpoint with `use_reentrant=False`, set `find_unused_parameters=False`, or use `static_graph=True`.",
    ),
    Signature(
        "python-exception",
        "cause",
        (r"An attempt has been made to start a new process before",),
        "a spawned process ran the script's top level again",
        'Put the code that starts the work under `if __name__ == "__main__":`.',
    ),
    Signature(
        "needs-input",
        "cause",
        (r"^EOFError: EOF when reading a line", r"api_key not configured"),
        "the job asked a question, and has no terminal to answer it",
        "Give the answer as a flag, or a login as a variable in `secrets` (HF_TOKEN, WANDB_API_KEY).",
    ),
    Signature(
        "command-not-found",
        "cause",
        (r"^FileNotFoundError",),
        "a program was not found: {line}",
        "Install it on this node, or put it on the PATH with `setup`.",
        within="in _execute_child",
    ),
    Signature(
        "python-exception",
        "cause",
        (r"^FileNotFoundError: .*' -> '", r"^FileExistsError", r"^OSError: .*Directory not empty"),
        "{line}",
        "Several ranks may race for the same file on shared storage. Let one rank of the whole job create, move and "
        "delete files, with a barrier after it, and make folders with `exist_ok=True`.",
    ),
    Signature(
        "python-exception",
        "cause",
        (r"^FileNotFoundError",),
        "{line}",
        "Several ranks may race to delete the same file on shared storage. Let one rank of the whole job do it.",
        within="in rmtree",
    ),
    Signature(
        "python-exception",
        "cause",
        (r"^FileNotFoundError", r"can't open file '", r"Error: .*does not appear to have a file named"),
        "{line}",
        "Check the path. Every node needs the file: one that only rank 0 writes, or only one node has, must be "
        "copied to the others (`sync`) or kept on shared storage.",
    ),
    Signature(
        "python-exception",
        "cause",
        (r"^PermissionError", r"Error: .*Read-only file system"),
        "{line}",
        "Check the owner and permissions of that path on this node, or write somewhere else.",
    ),
    Signature(
        "python-exception",
        "cause",
        (
            r"^ImportError: cannot import name",
            r"^AttributeError: module '(?:torch|numpy|transformers)[\w.]*' has no",
            r"Transformers does not recognize this architecture",
            r"^TypeError: .*got an unexpected keyword argument",
            r"^TypeError: Descriptors cannot",
            r"Error: .*is required for a normal functioning of this module",
            r"Error: Numpy is not available",
        ),
        "{line}",
        "The installed version of the package is probably not the one that the code expects: upgrade or pin it.",
    ),
)

_CHILD = r"(?:[Ww]orker|[Cc]hild|[Ss]ub-?process|[Pp]rocess|[Aa]ctor|[Ee]ngine|thread|[Ss]cheduler|[Ss]erver|[Tt]rial)"
WRAPPERS = (
    Signature(
        "unknown",
        "wrapper",
        (r"(?:Actor(?:Died|Unavailable)|RayActor|WorkerCrashed)Error", r"A worker died or was killed while executing"),
        "a Ray worker died without a word: it was killed, often for lack of host memory, or it crashed",
        "Look for the OOM killer in `dmesg -T` on its node, and read the worker's log in /tmp/ray/session_latest/logs.",
        silent_death=True,
    ),
    Signature(
        "unknown",
        "wrapper",
        (r"DataLoader worker \(pid.*exited unexpectedly", r"BrokenProcessPool", r"subprocesses has abruptly died"),
        "a data worker died without a word",
        "It may have been killed for lack of host memory or of /dev/shm: read `dmesg -T`. With no workers "
        "(`num_workers=0`) its own error shows.",
        silent_death=True,
    ),
    Signature(
        "unknown",
        "wrapper",
        (
            rf"^[\w.]*(?:Error|Exception): (?:\S+ ){{0,6}}{_CHILD}\S* (?:\S+ ){{0,5}}"
            r"(?:failed|died|dead|exited|terminated|crashed|did not complete|SHUTDOWN)",
            r"(?:Error|Exception): .*(?:root cause|[Ss]ee .{0,30}above|non-?zero exit)",
            r"(?:Engine\w*|CalledProcess|RayTask|Cancelled|TrainingFailed|WorkerGroup|ExecuteUserScript)Error\b",
            r"Error: (?:RPC call to \w+ timed out|cancelled)",
            r"^(?:[\w.]+\.)?(?:Base)?ExceptionGroup: ",
            r"CheckpointException ranks:",
            r"Received sigquit from a child|SIGQUIT received",
            r"^_?queue\.Empty",
            r"^(?:Exception|EOFError|(?:\w+\.)*TimeoutError):?$",
            r"Worker proc \S+ died unexpectedly",
            r"failed to be inspected",
            r"is already dead, terminating",
            r"(?:ORTE|PRTE) was unable to reliably start",
        ),
        "{line}; what failed before it is not known",
        "This only reports another process's failure. Look for that process's own output, and read `dmesg -T`.",
    ),
)
