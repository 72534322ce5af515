"""Errors of a node's memory, disks, limits and installed software."""

from orchestrator.failures.signatures.model import Signature
from orchestrator.node.supervise.job.last_error import FULL_DISK

_SHM = (
    "/dev/shm, the shared memory, is too small",
    "Enlarge it (`mount -o remount,size=64G /dev/shm`; for a container, `--ipc host` or `--shm-size`), "
    "or use fewer data loader workers.",
)
_CACHE = (
    "several processes wrote one cache of compiled kernels, probably on a shared file system",
    "Delete the cache, and point TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TORCH_EXTENSIONS_DIR at a local disk.",
)

SIGNATURES = (
    Signature("small-shm", "cause", (r"No space left on device",), *_SHM, within=r"SemLock|shared_memory|_share_fd"),
    Signature(
        "small-shm",
        "cause",
        (
            r"Error while creating shared memory segment",
            r"insufficient shared memory",
            r"out of shared memory",
            r"unable to (?:write to file|allocate shared memory\(shm\) for file) </torch_",
            r"failed to extend /dev/shm/",
            r"posix_fallocate failed",
            r"No space left on device.*/dev/shm",
            r"killed by signal: Bus error",
        ),
        *_SHM,
    ),
    Signature(
        "too-many-files",
        "cause",
        (r"Too many open files", r"received 0 items of ancdata"),
        "the process ran out of file descriptors",
        "Raise the limit on open files (`ulimit -n` in `setup`; `--ulimit nofile=` for a container), or use fewer data "
        'loader workers or `torch.multiprocessing.set_sharing_strategy("file_system")`.',
    ),
    Signature(
        "too-many-threads",
        "cause",
        (
            r"can't start new thread",
            r"pthread_create failed",
            r"Thread creation failed",
            r"ThreadPoolBuildError.*Resource temporarily unavailable",
            r"(?:fork: retry|thread|what\(\)): +Resource temporarily unavailable",
        ),
        "no more threads or processes could be started",
        "Raise `ulimit -u` or the container's `--pids-limit`, or lower OMP_NUM_THREADS and the number of workers.",
    ),
    Signature(
        "host-out-of-memory",
        "cause",
        (r"unable to mmap \d+ bytes from file .*Cannot allocate memory",),
        "the host could not map more memory",
        "Check free memory, `ulimit -v` and vm.max_map_count. Tensors kept from data loader workers each hold a map.",
    ),
    Signature(
        "host-out-of-memory",
        "cause",
        (
            r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
            r"^(?:[\w.]+\._?Ar(?:ray|row))?MemoryError\b",
            r"std::bad_alloc",
            r"\[Errno 12\] Cannot allocate memory",
            r"ut of memory: Kill",
            r"oom[-_]kill event",
            r"task [\d,-]+: Out Of Memory",
            r"Exceeded (?:job|step) memory limit",
            r"OOMKilled",
            r"unit has been killed by the OOM killer",
            r"node running low on memory",
            r"killed due to memory pressure",
            r"Failed to CUDA host alloc",
        ),
        "the host ran out of memory (RAM), or the job passed its limit",
        "Use fewer data loader workers, load the model with `low_cpu_mem_usage`, or offload less to the CPU. Under a "
        "scheduler or in a container, ask for more memory.",
    ),
    Signature(
        "disk-full",
        "cause",
        FULL_DISK,
        "a disk is full",
        "Free space or quota where the job writes (checkpoints, ~/.cache, /tmp), or keep fewer checkpoints. "
        "`orch exec -- df -h` shows every node's disks.",
    ),
    Signature(
        "shared-cache",
        "cause",
        (r"Stale file handle", r"^FileNotFoundError.*(?:triton|inductor)", r"JSONDecodeError", r"Text file busy"),
        *_CACHE,
        within=r"triton/(?:compiler|runtime)/|_inductor/codecache",
    ),
    Signature(
        "storage",
        "cause",
        (
            r"Stale file handle",
            r"\[Errno 5\] Input/output error",
            r"Error.*Transport endpoint is not connected: '",
            r"Error.*No locks available",
            r"does not appear to support flock",
        ),
        "the file system failed: {line}",
        "On NFS or another shared file system, another node may have replaced the file: keep caches on a local disk, "
        "and let one rank write. Otherwise check the mount and `dmesg`.",
    ),
    Signature(
        "ray-start",
        "symptom",
        (r"Failed to register worker \S* ?to Raylet", r"The current node timed out during startup"),
        "Ray's processes did not start on this node",
        "Read raylet.err and dashboard_agent.log in /tmp/ray/session_latest/logs. Under a scheduler or in a "
        "container, Ray starts a worker for every core of the machine: set `num_cpus` to those of the job.",
    ),
    Signature(
        "command-not-found",
        "cause",
        (r"(?:orted|prted): (?:command )?not found",),
        "mpirun's daemon was not found on another node",
        "Install the same MPI on every node, and give mpirun `--prefix`, since SSH does not pass on your PATH.",
    ),
    Signature(
        "host-out-of-memory",
        "cause",
        (r"PBS: job killed: v?mem ", r"TERM_MEMLIMIT: job killed"),
        "the scheduler ended the job at its memory limit (RAM)",
        "Ask for more memory, or use fewer data loader workers or offload less to the CPU.",
    ),
    Signature(
        "time-limit",
        "cause",
        (r"PBS: job killed: walltime", r"TERM_RUNLIMIT: job killed"),
        "the scheduler ended the job at its time limit",
        "Ask for more time, and resume from a checkpoint.",
    ),
    Signature(
        "time-limit",
        "cause",
        (r"CANCELLED AT \S+ DUE TO TIME LIMIT", r"Job \d+ has exceeded its time limit"),
        "Slurm ended the job at its time limit",
        "Ask for more time (`--time`), and resume from a checkpoint.",
    ),
    Signature(
        "preempted",
        "cause",
        (r"CANCELLED AT \S+ DUE TO PREEMPTION",),
        "Slurm preempted the job",
        "Submit it again, or with `--requeue`, and resume from a checkpoint.",
    ),
    # Ray gives these two below the error of an actor that died.
    Signature(
        "terminated",
        "cause",
        (r"node was terminated expectedly", r"because it was killed by `ray\.kill`"),
        "a Ray worker was stopped on purpose: {line}",
        "Find what stopped it: the job's own code, `ray stop`, a scheduler or a shutdown.",
        explains=("unknown",),
        warning=True,
    ),
    Signature(
        "node-lost",
        "cause",
        (r"actor's node was (?:terminated unexpectedly|preempted)", r"has died.*Owner's node has crashed"),
        "a Ray node was lost: {line}",
        "Check that node's `dmesg` and its raylet's log. A node that is very busy can miss Ray's heartbeats too.",
        explains=("unknown",),
        warning=True,
    ),
    Signature(
        "node-lost",
        "cause",
        (
            r"DUE TO NODE FAILURE",
            r"error: Node failure on",
            r"has been marked dead because",
            r"lost communication with",
        ),
        "a node was lost: {line}",
        "Check that node's power, network and `dmesg`, and go on without it.",
    ),
    Signature(
        "library-missing",
        "cause",
        (r"(?:Error|libraries): .*cannot open shared object file", r"Could not load library .*cannot open shared"),
        "{line}",
        "Install the library on this node, or add its folder to LD_LIBRARY_PATH (in `setup`, since a job skips most of "
        "~/.bashrc; mpirun needs `-x LD_LIBRARY_PATH`). A package built for another CUDA or ROCm version asks for that "
        "version's libraries.",
    ),
    Signature(
        "library-mismatch",
        "cause",
        (r"MKL_THREADING_LAYER=INTEL is incompatible",),
        "MKL's threading conflicts with the OpenMP library that torch loaded",
        "Set MKL_THREADING_LAYER=GNU, or import numpy before torch.",
    ),
    Signature(
        "library-mismatch",
        "cause",
        (
            r"(?:Error|lookup error): .*undefined symbol",
            r"version .(?:GLIBC|GLIBCXX|CXXABI)_[\d.]+' not found",
            r"Error: operator torchvision::nms does not exist",
            r"Error: numpy\.dtype size changed",
            r"Error: cuDNN version incompatibility",
        ),
        "a compiled package does not match the libraries here: {line}",
        "Reinstall or rebuild it for this version of torch and of the system, and check that LD_LIBRARY_PATH brings "
        "in no other version.",
    ),
    Signature(
        "build-failed",
        "cause",
        (
            r"does not match the version torch was compiled with",
            r"mismatches the version that was used to compile",
            r"CUDA_HOME (?:does not exist|environment variable is not set)",
            r"Could not find nvcc",
            r"/nvcc: (?:not found|No such file)",
            r"No such file or directory: '(?:[^']{0,200}/)?nvcc'",
        ),
        "an extension cannot be compiled, because the CUDA toolkit is missing or is not torch's version",
        "Install the toolkit that matches `torch.version.cuda`, and point CUDA_HOME at it.",
    ),
    Signature(
        "build-failed",
        "cause",
        (
            r"Error building extension",
            r"Ninja build failed",
            r"Ninja is required to load C\+\+ extensions",
            r"Failed to find C compiler",
            r"Failed to compile the C\+\+ dataset helper",
            r"fatal error: \S+\.h(?:pp)?: No such file",
            r"fatal +: Unsupported gpu architecture",
            r"ld: cannot find -l(?!aio|cufile)",  # DeepSpeed probes for those two whenever it is imported
        ),
        "an extension could not be compiled: {line}",
        "The compiler's first error says what is missing. Install it (a compiler, ninja, Python's headers, the right "
        "CUDA or ROCm toolkit), clear ~/.cache/torch_extensions, or use a prebuilt package.",
    ),
)
