"""Errors of RCCL, NCCL, Gloo, verbs and torch's store."""

from orchestrator.failures.signatures.model import Signature
from orchestrator.node.supervise.job.last_error import LINK_FAULTS

_COMPLETION = r"Got completion .*with (?:error |status=)(?:IBV_WC_\w+\()?"
_NO_GPUDIRECT = "NCCL_NET_GDR_LEVEL=LOC goes on without GPUDirect, more slowly."
_WAITS = (
    "Look for work that only some ranks do (preprocessing, evaluation, a checkpoint), or uneven data. If it is just "
    "slow, raise the time-out (`ddp_timeout`, or `timeout` of init_process_group)."
)
_NO_MASTER = "could not connect to the master, so the rendezvous failed"
_NO_MASTER_FIX = (
    "MASTER_ADDR must be rank 0's node, by a name or address that every node reaches, and no firewall may block "
    "MASTER_PORT. If they are right, see whether rank 0 started. With the c10d backend, the endpoint must also "
    "resolve to that node's own host name (/etc/hosts), or no node opens the store."
)

CAUSES = (
    Signature(
        "gpudirect",
        "cause",
        (r"ibv_reg_(?:dmabuf_)?mr\w* failed with error (?:Bad address|Operation not supported)",),
        "the NIC could not register GPU memory: GPUDirect RDMA does not work here",
        f"Load the peer memory module (nvidia-peermem), or use a driver with dma-buf. {_NO_GPUDIRECT}",
    ),
    Signature(
        "gpudirect",
        "cause",
        (_COMPLETION + r"4\b",),
        "RDMA met a local protection error, most often because ACS or the IOMMU blocks GPUDirect on this node",
        f"Turn ACS off and boot with iommu=pt; `orch doctor` checks both. {_NO_GPUDIRECT}",
    ),
    Signature(
        "memlock",
        "cause",
        (
            r"ibv_(?:reg_mr\w*|reg_dmabuf_mr|create_cq|create_qp) failed(?: with error Cannot allocate memory|\s*$)",
            r"RLIMIT_MEMLOCK is \d+ bytes",
        ),
        "RDMA could not lock memory, most often because the memlock limit is too low",
        "Set `* - memlock unlimited` in /etc/security/limits.conf and log in again; a container needs "
        "`--ulimit memlock=-1`. `orch doctor` shows the limit that the job gets.",
        explains=("rdma-queue-pair", "collective-error"),
    ),
    Signature(
        "link-down",
        "cause",
        LINK_FAULTS,
        "an RDMA port of this node went down, or its adapter failed",
        "Check that link's cable, transceiver and switch port; `orch doctor` shows its state and how often it has "
        "flapped. Go on without the node, or leave the HCA out of `hcas`.",
    ),
    Signature(
        "no-socket-interface",
        "cause",
        (
            r"no socket interface found",
            r"NET/Socket : (?:no|No usable listening) interface found",
            r"NET/IB : No IP interface found",
            r"Unable to find (?:address|interface) for: ",
        ),
        "no socket interface: NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names a NIC that this node lacks",
        "Remove those variables from your script and `env`, so that each node gets its own; `orch plan` shows them. "
        "A container needs the host's network.",
    ),
    Signature(
        "loopback-address",
        "cause",
        (r"connectFullMesh failed.*remote=\[127\.0\.1\.1\]", r"connect \[127\.0\.1\.1\]:\d+: Connection refused"),
        "Gloo was sent to 127.0.1.1, because a host's name resolves to loopback",
        "Set GLOO_SOCKET_IFNAME on each node to its own NIC. `orch up` does, unless the script overrides it.",
    ),
    Signature(
        "rdma-gid",
        "cause",
        (
            r"ibv_modify_qp failed with (?:error|\d+) (?:Network is unreachable|No such device|Invalid arg|No data)",
            r"ibv_query_gid failed",
        ),
        "an RDMA queue pair could not be connected, most often because of a wrong GID index",
        "Remove NCCL_IB_GID_INDEX from your script and `env`, or set `gid_index` to each node's RoCE v2 entry. "
        "`orch discover` lists the GIDs.",
    ),
    Signature(
        "rdma-queue-pair",
        "cause",
        (r"NET/OFI Unable to register memory",),
        "libfabric could not register memory: {line}",
        'For "Cannot allocate memory", raise the memlock limit. Otherwise upgrade libfabric and its plugin (on AWS, '
        "the EFA installer, or set FI_EFA_SET_CUDA_SYNC_MEMOPS=0), and check GPUDirect.",
    ),
    Signature(
        "gpudirect",
        "cause",
        (r"init failed for transport: IBGDA",),
        "NVSHMEM could not start its IBGDA transport",
        "It needs NICs that support it, the peer memory module (nvidia-peermem), and either the driver's "
        "PeerMappingOverride or GDRCopy.",
    ),
    Signature(
        "rdma-queue-pair",
        "cause",
        (r"ibv_reg_(?:dmabuf_)?mr\w* failed",),
        "RDMA could not register memory",
        f"`orch doctor` checks the memlock limit and GPUDirect's peer memory module. {_NO_GPUDIRECT}",
    ),
    Signature(
        "rdma-queue-pair",
        "cause",
        (
            r"ibv_(?:modify_qp|create_qp|create_cq|open_device|alloc_pd) failed",
            r"Attempted to connect incompatible devices",
        ),
        "an RDMA queue pair could not be set up",
        "Check with `orch doctor --deep` that the chosen HCAs reach each other, and narrow `hcas` (NCCL_IB_HCA) to "
        "those that do. On RoCE, check the GID index. If each rail is a network of its own, set NCCL_CROSS_NIC=0.",
    ),
    Signature(
        "cannot-connect",
        "cause",
        (r"Permission denied \(publickey", r"Host key verification failed"),
        "an SSH login was refused: {line}",
        "The launcher needs SSH without a password or a question to every node: install its key there, and accept the "
        "nodes' host keys. If it was git that logged in, give the node a key or a token for the repository.",
    ),
    Signature(
        "port-in-use",
        "cause",
        (r"EADDRINUSE", r"ddress already in use"),
        "a port is in use",
        "Remove the fixed port from your command, so that it uses the free MASTER_PORT that orch picks, "
        "or stop what holds it (`ss -ltnp`).",
    ),
    Signature(
        "collective-error",
        "cause",
        (r"NCCL WARN XML (?:Import|Parse)", r"^XML (?:Import|Parse)"),
        "a topology or graph file does not fit this machine: {line}",
        "Unset NCCL_TOPO_FILE and NCCL_GRAPH_FILE, which a cloud image may set in /etc/nccl.conf.",
    ),
    Signature(
        "nodes-differ",
        "cause",
        (r"Version mismatch: The cluster was started with",),
        "this node's Ray or Python is not the cluster's version",
        "Install the same versions of both on every node.",
    ),
    Signature(
        "nodes-differ",
        "cause",
        (r"socketFinalizeAccept: wrong type",),
        "the nodes chose different transports, most often because RDMA works on only some",
        "Make InfiniBand or RoCE work on every node (`orch doctor`), and give all the same NCCL. NCCL_IB_DISABLE=1 "
        "everywhere goes on with sockets, more slowly.",
    ),
    Signature(
        "nodes-differ",
        "cause",
        (
            r"Mismatched NCCL version detected",
            r"Message truncated : received",
            r"mismatch in (?:rank count|info) from procs",
            r"ss1\.ss_family == ss2\.ss_family",
        ),
        "the ranks differ in their library's version or its network settings: {line}",
        "Give every node the same torch, RCCL or NCCL and NCCL_* variables, and name an interface with the same kind "
        "of address in NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. `orch doctor` compares the nodes.",
    ),
)

# The most telling first.
SYMPTOMS = (
    Signature(
        "wait-timeout",
        "symptom",
        (r"^[\w.]*BrokenBarrierError",),  # `waiting.py` finds the rest
        "a wait for another process timed out, and no log says what held that one up: {line}",
        "The process that reports this only waited. Look at the one that holds the lock or does the work, often the "
        "first rank. Delete a lock that a dead run left behind; if the work is just slow, do it before the job or "
        "raise the time-out.",
    ),
    Signature(
        "collective-mismatch",
        "symptom",
        (
            r"op\.preamble\.length <= op\.nbytes",
            r"Received data size doesn't match expected size",
            r"Detected mismatch between collectives on ranks",
            r"message truncated : receiving",
            r"collective mismatch error",
            r"Detected a disagreement on list",
        ),
        "the ranks disagree about a collective's size or kind",
        "Look for shapes or calls that differ by rank. `--set env.TORCH_DISTRIBUTED_DEBUG=DETAIL` shows each rank's.",
    ),
    Signature(
        "rdma-retry-exceeded",
        "symptom",
        (r"IBV_WC_RETRY_EXC_ERR", _COMPLETION + r"12\b", r"ransport retry count(?:er)? exceeded"),
        "RDMA retry exceeded: packets to a peer were not acknowledged",
        "If the peer was alive, the fabric drops traffic: check ports and error counters with `orch doctor`, and find "
        "the link with `orch rccl-bench --locate`. On RoCE, check PFC and the GID index. A large fabric may need a "
        "higher NCCL_IB_TIMEOUT, and one whose rails are apart NCCL_CROSS_NIC=0.",
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (
            r"[Cc]onnect to \S+<\d+> (?:failed|returned)",
            r"ocketPollConnect(?: to \S+ failed|: connect returned)",
            r"Call to connect failed",
            r"<\d+> failed ?: (?:No route to host|Network is unreachable)",
        ),
        "the collective library could not connect to another rank's address",
        "Set NCCL_SOCKET_IFNAME on each node to an interface that the others reach (no docker or virtual one), and "
        "open the firewall between the nodes for all TCP ports. `orch up` proves a network first.",
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (r"connectFullMesh failed(?!.*(?:closed|reset) by)", r"gloo.*(?:Connect timeout|\] connect \[)"),
        "Gloo could not connect to another rank's address",
        "Set GLOO_SOCKET_IFNAME on each node to an interface that the others reach, and open the firewall between "
        "the nodes. `orch up` proves a network first.",
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (r"^socket\.gaierror",),
        _NO_MASTER,
        _NO_MASTER_FIX,
        within="torch/distributed/",
        master_unreachable=True,
    ),
    Signature(
        "rendezvous-timeout",
        "symptom",
        (r"client socket has timed out",),
        _NO_MASTER,
        _NO_MASTER_FIX,
        master_unreachable=True,
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (
            r"client socket has failed to connect",
            r"Error: .*connect\(\) timed out",
            r"Error: The IPv[46] network addresses of .* cannot be retrieved",
        ),
        _NO_MASTER,
        _NO_MASTER_FIX,
        master_unreachable=True,
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (
            r"unable to complete a TCP connection",
            r"Open MPI failed to TCP connect",
            r"does not know how to route a message",
        ),
        "MPI could not connect to another node",
        "Name an interface that all nodes reach (`--mca btl_tcp_if_include` and `oob_tcp_if_include`), and open the "
        "firewall between them.",
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (r"At least one pair of MPI processes are unable to reach",),
        "MPI found no way to connect two of its processes",
        "Name an interface that all nodes share (`--mca btl_tcp_if_include`), and keep `self` and `tcp` in `--mca "
        "btl`.",
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (r"Error: host not found: ",),
        "the master's name does not resolve",
        "Check MASTER_ADDR. Under Kubernetes the name exists only once the master runs, so wait for it before you "
        "start.",
        master_unreachable=True,
    ),
    Signature(
        "cannot-connect",
        "symptom",
        (
            r"Error(?!.*gloo.*(?:Read error|writev)).*No route to host",
            r"Failed to connect to GCS",
            r"ssh: (?:connect to host|Could not resolve)",
        ),
        "could not connect: {line}",
        "Check the address, the interface and the firewall between the nodes, and that the other side runs.",
    ),
    Signature(
        "collective-timeout",
        "symptom",
        (r"DeepEP (?:\S+ ){0,6}timeout",),
        "DeepEP's exchange between experts timed out",
        "A rank died or was late, or RDMA does not work between them: read the other ranks' logs, and run DeepEP's "
        "own tests on these nodes.",
        explains=("gpu-error",),  # its kernels trap after a time-out
    ),
    Signature(
        "collective-timeout",
        "symptom",
        (r"Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=1,",),
        "the first collective timed out",
        "If every rank reached it, the GPUs cannot talk: try NCCL_P2P_DISABLE=1, and check ACS, the IOMMU and the "
        f"network with `orch doctor --deep`. {_WAITS}",
    ),
    Signature(
        "collective-timeout",
        "symptom",
        (r"retrieving ncclUniqueId from .*(?:Socket Timeout|wait timeout)",),
        "the wait for rank 0 to reach a group's first collective timed out",
        _WAITS,
        names_missing_rank=True,
    ),
    Signature(
        "collective-timeout",
        "symptom",
        (
            r"Watchdog caught collective operation timeout",
            r"Timed out waiting \d+ms for (?:recv|send) operation",
            r"failed to pass monitoredBarrier",
            r"timed out in monitoredBarrier",
            r"Timeout at collective: ",
            r"Received a dump signal due to a collective timeout",
            r"watchdog got stuck for",
            r"due to ProcessGroupNCCL watchdog hang",
            r"^\[F\d+ [\d:. ]*ProcessGroupNCCL\.cpp",  # the watchdog's monitor ends the process, at times with no words
        ),
        "a collective timed out",
        f"{_WAITS} Set `hang_timeout` below it and orch names the rank and its line; `orch stacks` does so while the "
        "job hangs.",
    ),
    Signature(
        "hang",
        "symptom",
        (r"[Ww]atchdog timeout \(self\.watchdog_timeout", r"Engine iteration timed out"),
        "the inference engine hung in a step, and its watchdog ended it",
        "Take the workers' stacks while it hangs (`orch stacks`). If the step is only slow, raise `--watchdog-timeout` "
        "(SGLang) or VLLM_ENGINE_ITERATION_TIMEOUT_S.",
    ),
    Signature(
        "rank-mismatch",
        "symptom",
        (r"DDP expects same model across all ranks", r"appears not to match (?:sizes|strides) of the same param"),
        "the ranks built different models, or their first collective failed",
        "Build the same model on every rank. A count of 0 or an absurd one means that the exchange itself failed: "
        "try NCCL_P2P_DISABLE=1, and `orch doctor --deep`.",
    ),
    Signature(
        "peer-lost",
        "victim",
        (r"Socket Timeout", r"wait timeout after"),
        "this node's workers finished, and another node's did not",
        "Read the other nodes' logs: the cause is there.",
        within="_exit_barrier",
    ),
    Signature(
        "rendezvous-timeout",
        "symptom",
        (
            r"Timed out after \d+ seconds waiting for clients",
            r"RendezvousTimeoutError",
            r"wait timeout after \d+ms",
            r"Error: Socket Timeout",
            r"Timed out initializing process group",
        ),
        "not every rank arrived at the rendezvous in time",
        "Every node needs the same NNODES, MASTER_ADDR and MASTER_PORT and a NODE_RANK of its own, and no firewall "
        "may block that port. Check that the command does not override what `orch plan` shows.",
    ),
    Signature(
        "peer-lost",
        "victim",
        (r"Error: (?:Broken pipe|Connection reset)", r"RendezvousConnectionError", r"DistNetworkError"),
        "the connection to torchrun's store was lost, and no log says why",
        "The agent that holds the store has ended or cannot be reached: read that node's log. If another job uses "
        "the same `--rdzv-endpoint`, its end closes the store; give each its own port.",
        within="c10d_rendezvous_backend.py.*_call_store",
    ),
    Signature(
        "peer-lost",
        "victim",
        (
            r"Connection closed by (?:remote )?peer",
            r"remote process exited or there was a network error",
            r"ncclRemoteError",
            r"another (?:task|rank|worker) (?:has )?(?:died|crashed)",  # JAX aborts every process that is left
            r"(?:gloo|NCCL WARN|c10d|TCPStore|ocket[A-Z]).*(?:Connection (?:reset|refused)|Broken pipe)",
            r"gloo.*Socket (?:unexpectedly )?closed",
            r"DistNetworkError",
            r"[Ff]ailed to recv, got 0 bytes",
            r"Rendezvous(?:Connection|Closed)Error",
            r"connectFullMesh failed",
            r"NCCL communicator was aborted",
            r"retrieving ncclUniqueId from .* got error",
            r"Horovod has been shut down",
            _COMPLETION + r"5\b",
        ),
        "the connection to another rank was lost, and no log says why",
        "The cause is on the peer or in the network: read the peer's log and `dmesg`, and run `orch doctor`.",
    ),
    Signature(
        "collective-error",
        "symptom",
        (_COMPLETION + r"\d",),
        "an RDMA transfer failed: {line}",
        "Check that the nodes' HCAs, MTUs and firmware agree, and ACS and GPUDirect, with `orch doctor --deep`.",
    ),
    Signature(
        "collective-error",
        "symptom",
        (
            r"NCCL [Ee]rror(?: in| \d+)?:",
            r"nccl(?:System|Internal|UnhandledCuda)Error",
            r"DistBackendError",
            r"Test NCCL failure",
            r"nccl[A-Z]\w{1,30} failed: ",
            r"^[\w.]*N(?:ccl|CCL)Error: ",
            r"(?:Error|Exception): .*\b[NR]CCL (?:[Ee]rror\b|operation .* failed)",  # as other frameworks pass it on
        ),
        "the collective library failed, and did not say why",
        "Run again with `--set env.NCCL_DEBUG=INFO`, and try the library alone with `orch rccl-bench`. If it is "
        "always the same node, check it with `orch doctor`.",
    ),
)
