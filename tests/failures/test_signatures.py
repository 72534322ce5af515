import pytest

from orchestrator.failures import signatures
from orchestrator.failures.kinds import KINDS
from orchestrator.failures.model import NodeEvidence
from orchestrator.failures.verdict import explain

WARN = "gpu02:4711:4790 [3] misc/ibvwrap.cc:187 NCCL WARN "
COMPLETION = WARN + "NET/IB: Got completion from peer 192.0.2.2<43767> with "
GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/"
ACTOR_DIED = "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
# The libraries' own wording, with made-up names and numbers.
WORDING = {
    "gpu-out-of-memory": [
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total capacity of 192 GiB",
        "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB",
        "RuntimeError: CUDA error: out of memory",
        WARN + "Cuda failure 2 'out of memory'",
    ],
    "host-out-of-memory": [
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] err == 0. DefaultCPUAllocator: can't allocate memory: you",
        "MemoryError",
        "=>> PBS: job killed: mem 20kb exceeded limit 10kb",
        "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7.28 TiB for an array",
        "OSError: [Errno 12] Cannot allocate memory",
        "  what():  std::bad_alloc",
    ],
    "scratch-reclaim": ["gpu02:71:71 [0] [FATAL ERROR]: HSA_NO_SCRATCH_RECLAIM=1 must be set to avoid performance"],
    "small-shm": [
        "Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)",
        "RuntimeError: unable to write to file </torch_18_369_0>: No space left on device (28)",
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. It is possible that dataloader's",
    ],
    "memlock": [
        WARN + "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
        WARN + "Call to ibv_create_qp failed with error Cannot allocate memory",
        WARN + "Call to ibv_reg_mr failed",
    ],
    "disk-full": [
        "OSError: [Errno 28] No space left on device",
        "OSError: [Errno 122] Disk quota exceeded",
        "RuntimeError: [enforce fail at inline_container.cc:664] . unexpected pos 704 vs 598",
    ],
    "wrong-gpu-target": [
        "RuntimeError: HIP error: invalid device function",
        "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    ],
    "no-launcher": [
        "KeyError: 'LOCAL_RANK'",
        "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected, "
        "but not set",
    ],
    "needs-input": ["EOFError: EOF when reading a line"],
    "bad-arguments": [
        "train.py: error: unrecognized arguments: --local-rank=0",
        "train.py: error: the following arguments are required: --model",
        "swift sft: error: argument --lr: invalid float value: 'x'",
    ],
    "collective-mismatch": [
        "  what():  [enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 200 vs 4",
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective:",
    ],
    "gpu-hardware": ["RuntimeError: CUDA error: uncorrectable ECC error encountered"],
    "gpu-memory-fault": [
        "Memory access fault by GPU node-4 (Agent handle: 0x55d0c0) on address 0x7f10a000. Reason: Page not present.",
        "RuntimeError: CUDA error: an illegal memory access was encountered",
    ],
    "gpu-assert": [
        "RuntimeError: CUDA error: device-side assert triggered",
        "Queue error: HSA_STATUS_ERROR_EXCEPTION: An HSAIL operation resulted in a hardware exception. code: 0x1016",
    ],
    "no-gpu": ["RuntimeError: No HIP GPUs are available", "AssertionError: Torch not compiled with CUDA enabled"],
    "too-many-ranks": [
        "RuntimeError: HIP error: invalid device ordinal",
        "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000",
    ],
    "no-socket-interface": [
        WARN + "Bootstrap : no socket interface found",
        "RuntimeError: [enforce fail at device.cc:84] ifa != nullptr. Unable to find address for: eth9",
    ],
    "loopback-address": [
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:152] timed out connecting: remote=[127.0.1.1]:4000"
    ],
    "rdma-gid": [
        WARN + "Call to ibv_modify_qp failed with error Network is unreachable",
        WARN + "Call to ibv_modify_qp failed with error No such device",
    ],
    "rdma-queue-pair": [
        WARN + "Call to ibv_modify_qp failed with error Connection timed out",
        WARN + "Call to ibv_reg_mr_iova2 failed with error Invalid argument",
    ],
    "rdma-retry-exceeded": [
        COMPLETION + "status=12 opcode=1 len=0 vendor err 129 (Send) hca mlx5_1",
        COMPLETION + "status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) reqSize=0 vendor_err=129",
    ],
    "port-in-use": [
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address. "
        "port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use",
        "OSError: [Errno 98] Address already in use",
    ],
    "nan-loss": [
        "AssertionError: Rank 5: found NaN in local forward loss calculation. Device: 5, node: gpu02",
        "Exception: Current loss scale already at minimum - cannot decrease scale anymore. Exiting run.",
        "step 30 loss nan",
    ],
    "checkpoint-missing": ["ValueError: Can't find a valid checkpoint at out/checkpoint-40"],
    "module-missing": ["ModuleNotFoundError: No module named 'peft'", "/usr/bin/python3: No module named torch"],
    "collective-timeout": [
        "[rank3]:[E101 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank 3] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=18, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600027 milliseconds",
        GLOO + "unbound_buffer.cc:78] Timed out waiting 4000ms for recv operation to complete",
    ],
    "rendezvous-timeout": [
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
        "torch.distributed.DistNetworkError: The client socket has timed out after 900000ms while trying to connect",
    ],
    "peer-lost": [
        GLOO + "pair.cc:553] Connection closed by peer [192.0.2.3]:9425",
        WARN + "socketProgressOpt: Call to recv from 192.0.2.3<52035> failed : Connection reset by peer",
        "ncclRemoteError: remote process exited or there was a network error",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
        COMPLETION + "status=5 opcode=0 len=0 vendor err 249 (Recv)",
    ],
    "collective-error": ["ncclSystemError: System call (e.g. socket, malloc) or external library call failed"],
    "gpu-busy": ["RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"],
    "fabric-manager": [
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
    ],
    "gpu-driver": ["RuntimeError: CUDA error: CUDA driver version is insufficient for CUDA runtime version"],
    "gpu-setting": [WARN + "hipIpcGetMemHandle failed : invalid argument"],
    "gpu-peer-access": [WARN + "Cuda failure 217 'peer access is not supported between these two devices'"],
    "forked-gpu": ["RuntimeError: Cannot re-initialize CUDA in forked subprocess."],
    "gpu-error": ["RuntimeError: HIP error: invalid argument", "gpu02: Test HIP failure common.cu:99 'invalid value'"],
    "too-many-files": ["OSError: [Errno 24] Too many open files", "RuntimeError: received 0 items of ancdata"],
    "too-many-threads": ["RuntimeError: can't start new thread"],
    "shared-cache": [
        "Traceback (most recent call last):\n"
        '  File "/v/site-packages/triton/compiler/compiler.py", line 9, in compile\n'
        "OSError: [Errno 116] Stale file handle"
    ],
    "storage": ["OSError: [Errno 116] Stale file handle", "OSError: [Errno 5] Input/output error"],
    "time-limit": [
        "slurmstepd: error: *** JOB 7 ON gpu02 CANCELLED AT 2026-01-01T10:00:00 DUE TO TIME LIMIT ***",
        "=>> PBS: job killed: walltime 61 exceeded limit 60",
        "TERM_RUNLIMIT: job killed after reaching LSF run time limit.",
    ],
    "preempted": ["slurmstepd: error: *** JOB 7 ON gpu02 CANCELLED AT 2026-01-01T10:00:00 DUE TO PREEMPTION ***"],
    "node-lost": [
        "srun: error: Node failure on gpu03",
        ACTOR_DIED + "\tthe actor's node was terminated unexpectedly: health check failed",
    ],
    "terminated": [
        ACTOR_DIED + "\tthe actor's node was terminated expectedly: received SIGTERM",
        ACTOR_DIED + "The actor is dead because it was killed by `ray.kill`.",
    ],
    "library-missing": ["ImportError: libamdhip64.so.6: cannot open shared object file: No such file or directory"],
    "library-mismatch": ["ImportError: /v/fused.so: undefined symbol: _ZN3c105ErrorC2Ev"],
    "build-failed": ["RuntimeError: Error building extension 'fused_adam'"],
    "gpudirect": [WARN + "Call to ibv_reg_mr_iova2 failed with error Bad address", COMPLETION + "status=4 opcode=0"],
    "link-down": [WARN + "NET/IB : mlx5_1:1 Got async event : port error"],
    "nodes-differ": [WARN + "Mismatched NCCL version detected : rank 0 version 22105 rank 8 version 22703"],
    "cannot-connect": [
        WARN + "socketStartConnect: Connect to 192.0.2.3<41001> failed : No route to host",
        "RuntimeError: The client socket has failed to connect to any network address of (gpu01, 29500).",
        "me@gpu03: Permission denied (publickey).",
    ],
    "checkpoint-mismatch": ["RuntimeError: Error(s) in loading state_dict for Net:"],
    "file-damaged": ["RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"],
    "download": ["OSError: You are trying to access a gated repo."],
    "bad-settings": [
        "AssertionError: Check batch related parameters. train_batch_size is not equal to micro_batch_per_gpu * ...",
        "There are not enough slots available in the system to satisfy the 16",
    ],
    "unused-parameters": ["RuntimeError: Expected to have finished reduction in the prior iteration before starting"],
    "python-exception": ["PermissionError: [Errno 13] Permission denied: '/data/out'"],
    "unschedulable": ["ValueError: Total available GPUs 4.0 is less than total desired GPUs 8"],
    "ray-start": ["core_worker.cc:1: Failed to register worker 01ff to Raylet. IOError: No such file or directory"],
    "launch-failed": ["srun: error: task 3 launch failed: Unspecified error"],
    "command-not-found": ["sh: 1: orted: not found"],
    "hang": ["[2026-01-01 10:00:00 TP1] Watchdog timeout (self.watchdog_timeout=300)"],
    "wait-timeout": ["threading.BrokenBarrierError"],
    "rank-mismatch": ["RuntimeError: DDP expects same model across all ranks, but Rank 1 has 4 params"],
    "unknown": ["RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly"],
}


@pytest.mark.parametrize(("kind", "line"), [(kind, line) for kind, lines in WORDING.items() for line in lines])
def test_a_known_error_is_named_with_its_line_and_a_fix(kind, line):
    lines = [(None, text) for text in ["loading"] * 600 + line.split("\n") + [""] * 600]
    verdict = explain([NodeEvidence("gpu02", lines=lines, state="failed", exit_code=1)])
    assert verdict.kind == kind
    assert verdict.evidence[-1] in line
    assert verdict.cause and verdict.fix


def test_every_pattern_has_wording_here():
    assert {each.kind for each in signatures.SIGNATURES if each.patterns and each.role != "echo"} == set(WORDING)


def test_every_kind_has_a_short_description():
    from_logs = {each.kind for each in signatures.SIGNATURES if each.role != "echo"} - {"sockets"}  # only a warning
    from_supervisors = {"setup", "not-ready", "expired", "signal", "service"}
    assert set(KINDS) == from_logs | from_supervisors
    assert [kind for kind, description in KINDS.items() if len(description.split()) > 10] == []
