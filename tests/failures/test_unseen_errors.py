"""Errors that no signature words: they are judged by frames, sender, the library's trail, origin and process."""

import pytest

from orchestrator.failures import logfiles
from orchestrator.failures.logfiles import evidence_from_files
from orchestrator.failures.verdict import explain

C10D = "/v/site-packages/torch/distributed/distributed_c10d.py"
STEPS = [f"step {step} loss 0.5" for step in range(1, 6)]
DIED = "E0101 10:00:01.0 7 api.py:1002] failed (exitcode: {}) local_rank: 0 (pid: 80) of binary: python"
CANCELLED = "slurmstepd-oak1: error: *** {} ON oak1 CANCELLED AT 2026-01-01T10:00:00 {}***"
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:3, internal error"
AT_THE_LINE = "Start at the line shown"


def raised(error, path="train.py", top="<module>", source="step()"):
    frames = [f'  File "train.py", line 9, in {top}', "    run()", f'  File "{path}", line 4, in f', f"    {source}"]
    return ["Traceback (most recent call last):", *frames, *error.split("\n")]


def behind(prefix, lines):
    return [prefix + line for line in lines]


def rank(number, lines):
    return behind(f"[rank{number}]: ", lines)


def started(ranks):
    return [f"[rank{number}]: ready" for number in ranks]


def waited_for_first(number, in_group):
    words = "successfully reached monitoredBarrier, but received errors while waiting for send/recv from rank 0."
    return rank(number, raised(f"RuntimeError: Rank {in_group} {words}\n Original exception: \nTimed out", C10D))


def names_absent(number, absent):
    return rank(number, raised(f"RuntimeError: [Rank 0]: Ranks {absent} failed to pass monitoredBarrier in 9 ms", C10D))


def watchdog(number, in_group=None, sequence=70):
    own = number if in_group is None else in_group
    work = f"WorkNCCL(SeqNum={sequence}, OpType=ALLREDUCE, NumelIn=8"
    return f"[rank{number}]:[Rank {own}] Watchdog caught collective operation timeout: {work}"


def summary(number, code=1, host="oak1"):
    return ["Failures:", f"  host : {host}", f"  rank : {number} (local_rank: 0)", f"  exitcode : {code} (pid: 80)"]


@pytest.fixture
def why_of(tmp_path):
    def why_of(files):
        for name, lines in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("".join(line + "\n" for line in lines))
        return explain(evidence_from_files([tmp_path]))

    return why_of


@pytest.fixture
def why(why_of):
    return lambda *logs: why_of({f"gpu{number}.log": lines for number, lines in enumerate(logs)})


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (raised("RuntimeError: Operation timed out!", source="work.wait()"), "collective-timeout"),
        (raised("RuntimeError: the exchange gave up\nOriginal exception: Timed out", C10D), "collective-timeout"),
        (raised("RuntimeError: [gloo/pair.cc:5] Read error [192.0.2.1]:4: No such luck"), "peer-lost"),
        (raised("ConnectionResetError: [Errno 104] Connection reset by peer", C10D), "peer-lost"),
        (raised("TimeoutError", source="dist.all_gather_object(out, x)"), "collective-timeout"),
        ([watchdog(3), *raised("ValueError: cannot convert float NaN to integer")], "collective-timeout"),
    ],
)
def test_a_rank_that_only_waited_is_not_named(why, lines, kind):
    verdict = why([*started(range(8)), *rank(3, lines), DIED.format(1), *summary(3)])
    assert (verdict.kind, verdict.rank) == (kind, None)


@pytest.mark.parametrize(
    "error", ["RuntimeError: Tensors must be contiguous", "TypeError: timeout must be a timedelta, not int"]
)
def test_a_collective_that_refuses_its_arguments_is_the_callers_fault(why, error):
    verdict = why(waited_for_first(1, 1), [*rank(3, raised(error, C10D)), DIED.format(1), *summary(3)])
    assert (verdict.node, verdict.rank, verdict.cause) == ("gpu1", 3, error)


@pytest.mark.parametrize(
    ("lines", "culprit"),
    [
        (waited_for_first(2, 2), 0),
        ([*waited_for_first(7, 3), *waited_for_first(5, 1)], 4),  # the group is 4 to 7
        (waited_for_first(5, 1), None),  # it may be 4 and 5, or 1 and 5
        ([*names_absent(4, "2"), *waited_for_first(5, 1)], 6),
        ([*names_absent(0, "1, 2"), *waited_for_first(1, 1)], 2),
        ([watchdog(0), *waited_for_first(1, 1)], None),  # rank 0 was waiting elsewhere
    ],
)
def test_numbers_within_a_group_are_made_global(why, lines, culprit):
    verdict = why([*lines, *started(range(8))])
    assert (verdict.kind, verdict.rank) == ("collective-timeout", culprit)


def test_a_rank_that_the_watchdog_aborted_did_not_crash(why):
    unprefixed = watchdog(5, in_group=1).removeprefix("[rank5]:")
    verdict = why([unprefixed, DIED.format(-6), *summary(5, code=-6)])
    assert (verdict.kind, verdict.rank) == ("collective-timeout", None)


def test_counts_of_another_group_blame_nobody(why):
    failed = "[rank0]:[PG ID 2 Rank 0] failure detected by watchdog at work sequence id: 70"
    told = (
        "[rank3]:[PG ID 0 Rank 3] Received a dump signal due to a collective timeout from rank 0. Last enqueued work: 4"
    )
    assert why([watchdog(0), failed, told]).rank is None


def test_where_every_rank_had_started_a_gpu_or_a_link_is_stuck(why):
    verdict = why([watchdog(0), watchdog(1)], [watchdog(2), watchdog(3)])
    assert verdict.blameless and "a GPU or a link" in verdict.fix
    assert "a GPU or a link" not in why(["world_size: 8", watchdog(0), watchdog(1)], [watchdog(2), watchdog(3)]).fix
    assert "a GPU or a link" not in why([watchdog(0), watchdog(1)], STEPS).fix


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([CANCELLED.format("JOB 7", "")], "scancel"),
        ([CANCELLED.format("STEP 7.0", "DUE to SIGNAL Terminated ")], "scancel"),
        (["Received 15 death signal, shutting down workers", CANCELLED.format("JOB 7", "")], "scancel"),
        ([*rank(1, raised("RuntimeError: Connection closed by peer")), CANCELLED.format("JOB 7", "")], "scancel"),
        ([CANCELLED.format("JOB 7", "DUE TO JOB REQUEUE ")], "requeue"),
        ([CANCELLED.format("JOB 7", "DUE TO TIME LIMIT ")], "time limit"),
        (["srun: Terminating StepId=7.0", CANCELLED.format("STEP 7.0", "")], "its launcher"),
        (["Received Signals.SIGINT death signal, shutting down workers"], "Ctrl-C"),
        (raised("KeyboardInterrupt"), "Ctrl-C"),
        (["Received 15 death signal, shutting down workers"], "from outside"),
    ],
)
def test_a_signal_is_explained_by_its_sender(why, lines, words):
    assert words in why([*STEPS, *lines]).cause


def test_the_node_that_saw_the_sender_speaks_for_all(why):
    verdict = why(["Received 15 death signal, shutting down workers"], [CANCELLED.format("JOB 7", "")])
    assert verdict.blameless and "scancel" in verdict.cause


@pytest.mark.parametrize(
    ("trail", "last_error", "words"),
    [
        (["/b/src/graph/search.cc:9 NCCL WARN odd"], "odd", "topology"),
        ([], "Could not find rev link for 0/1 -> 0/2", "topology"),
        (["transport/p2p.cc:9 NCCL WARN odd"], "odd", "P2P"),
        (["transport/net_ib/p2p.cc:9 (isend) NCCL WARN odd"], "odd", "HCAs"),
        (["NCCL INFO misc/socket.cc:4 -> 2", "NCCL INFO bootstrap.cc:9 -> 2"], "", "NCCL_SOCKET_IFNAME"),
        (["NCCL INFO transport/shm.cc:9 -> 2", "NCCL INFO init.cc:9 -> 2"], "", "/dev/shm"),
        (["NCCL INFO NCCL_SOCKET_IFNAME set by environment to ib9"], "Net : unsupported socket", "IFNAME=ib9"),
        (["NCCL INFO comm 0x1 rank 0 nRanks 2 nNodes 1 localRanks 2"], "odd", "on one node"),
        (["NCCL INFO net_ib.cc:9 -> 2", "NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE"], "", "NCCL_DEBUG"),
    ],
)
def test_an_error_of_the_library_is_placed_by_its_trail(why, trail, last_error, words):
    verdict = why([*behind("oak:1:2 [0] ", trail), *raised(NCCL_ERROR), "Last error:", last_error])
    assert verdict.kind == "collective-error" and words in f"{verdict.cause} {verdict.fix}"


@pytest.mark.parametrize("prefix", ["[actor3|1]:", "<w-7> ", "(job 12/a) "])
def test_a_prefix_is_learnt_from_the_librarys_lines(why, prefix):
    assert "odd ring" in why(behind(prefix, ["ncclSystemError: System call failed.", "Last error:", "odd ring"])).cause


def test_a_fault_within_one_node_beats_the_time_outs_of_the_others(why):
    local = [*raised(NCCL_ERROR), "Last error:", "No path computed to go from GPU/0 to GPU/1", DIED.format(1)]
    assert why([watchdog(0), DIED.format(-6)], local).node == "gpu1"


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (raised("OSError: /v/libx.so.1: cannot map zero-fill pages"), "ulimit -v"),
        (raised("ImportError: /v/libgomp.so.1: cannot allocate memory in static TLS block"), "LD_PRELOAD"),
        (raised("ImportError: /v/_C.so: invalid ELF header"), "reinstall"),
        (["python: error while loading shared libraries: libm.so.6: failed to map segment"], "noexec"),
        (raised("openai.RateLimitError: Error code: 429 - slow down"), "rate of requests"),
        (raised("wandb.errors.CommError: permission denied"), "token or key"),
        (raised("botocore.exceptions.ClientError: An error occurred (503) when calling GetObject"), "server failed"),
        (raised("urllib.error.HTTPError: HTTP Error 404: Not Found"), "does not have"),
        (raised("BlockingIOError: [Errno 11] Resource temporarily unavailable"), "ulimit"),
        (raised("OSError: [Errno 18] Invalid cross-device link"), "local disk"),
        (raised("IsADirectoryError: [Errno 21] Is a directory: 'a'"), AT_THE_LINE),
        (raised("TypeError: bad argument", "/v/site-packages/requests/api.py"), AT_THE_LINE),
        (raised("ValueError: expected 404 rows, got 503"), AT_THE_LINE),
    ],
)
def test_an_unknown_error_is_advised_on_by_its_origin(why, lines, words):
    assert words in why(lines).fix


CAUGHT = raised("KeyError: 'answer 7'", top="grade")
LOGGED = ["2026-01-01 10:00:00,1 ERROR judge: no mark", *CAUGHT]


@pytest.mark.parametrize(
    "lines",
    [
        behind("(Judge pid=5) ", [*CAUGHT, "next sample"]),
        behind("(Judge pid=5) ", [*LOGGED, "ERROR: sample 7 has no mark", "next sample"]),
        behind("[rank2]:ERROR 01-01 10:00:00 [a.py:1] ", CAUGHT) + ["[rank2]:INFO 01-01 10:00:00 [a.py:2] next"],
        [*LOGGED, "building the index"],
        [*CAUGHT, *STEPS, *raised("KeyError: 'another question'", top="grade")],
        ["+ trap 'echo ERROR: no such file' ERR", "++ echo 'Fatal error: none'"],
        ["ERROR: no cache", "+ python train.py"],
        ["could not find a cache, building one"],
        ["INFO: config.json not found"],
        [*STEPS, "could not draw the plot"],
    ],
)
def test_a_process_that_lives_on_raises_no_alarm(why, lines):
    assert why(lines) is None


@pytest.mark.parametrize(
    "lines",
    [
        LOGGED,
        [*LOGGED, "cleaning up"],
        [*LOGGED, "saved the state", DIED.format(1)],
        [*behind("(Judge pid=5) ", CAUGHT), "(Judge pid=6) next sample"],
        behind("(Judge pid=5) ", [*raised("KeyError: 'answer 7'", top="main"), "goodbye"]),
        [*raised("KeyError: 'answer 7'", "other.py", top="grade"), *STEPS, *CAUGHT],
        [*raised("KeyError: 'answer 7'"), *["+ rm -f lock"] * 100],
    ],
)
def test_an_exception_with_no_sign_of_life_after_it_counts(why, lines):
    assert why(lines).cause == "KeyError: 'answer 7'"


@pytest.mark.parametrize(
    "words",
    [
        "job.sh: line 4: DATA: unbound variable",
        "job.sh: line 4: cd: /scratch/me: Not a directory",
        "critical libmamba Cannot activate, prefix does not exist at: /envs/lab",
        "The dataset folder does not exist",
    ],
)
def test_a_log_that_ends_before_any_training_gives_its_last_words(why, words):
    assert words in why(["+ set -e", words, "", "+ cleanup", "+ rm -f lock", "+ return"]).cause


@pytest.mark.parametrize(
    "names",
    [
        ("{}.out", "{}.err"),
        ("{}.stdout", "{}.stderr"),
        ("{}_out.log", "{}_err.log"),
        ("{}/stdout.log", "{}/stderr.log"),
    ],
)
def test_stdout_and_stderr_are_one_node(why_of, names):
    out, err = names
    files = {out.format(task): STEPS for task in "ab"} | {err.format(task): raised("KeyError: 'x'") for task in "ab"}
    verdict = why_of(files)
    assert verdict.everywhere and verdict.node == "a"


def test_a_task_is_named_after_its_host(why_of):
    failed = [*rank(1, raised("KeyError: 'x'")), DIED.format(1), *summary(1, host="oak2.example")]
    assert why_of({"task-0.out": STEPS, "task-0.err": [], "task-1.out": STEPS, "task-1.err": failed}).node == "oak2"


def test_the_lines_of_one_stream_do_not_outlive_an_error_in_the_other(why_of):
    assert why_of({"a.out": ["Memory access fault by GPU node-4"], "a.err": STEPS}).kind == "gpu-memory-fault"
    assert why_of({"a.out": [*STEPS, "{'train_runtime': 8.1}"], "a.err": [*CAUGHT, "ERROR: no plot"]}) is None


def test_a_batch_scripts_log_gives_way_to_those_of_its_tasks(why_of):
    batch = ["srun: error: oak1: task 0: Exited with exit code 1", "srun: error: oak2: task 1: Terminated"]
    verdict = why_of({"job-7.err": batch, "task-0.err": [*started(range(2)), *names_absent(0, "1")]})
    assert (verdict.kind, verdict.rank) == ("collective-timeout", 1)


@pytest.mark.parametrize("block_bytes", [97, 1000, 1 << 18])
def test_skimming_misses_nothing_wherever_a_block_ends(why, monkeypatch, block_bytes):
    monkeypatch.setattr(logfiles, "_BLOCK_BYTES", block_bytes)
    steps = [f"\r 5%|█ | {n}/9000 [00:01<00:09, 9it/s]\rstep {n} loss 0.5 memory {n}" for n in range(400)]
    diverged = [line.replace("0.5", "nan") for line in steps]
    assert why([*steps, *CAUGHT, *steps, *diverged, *steps]) is None
    assert why([*steps, *diverged, *steps, *diverged]).kind == "nan-loss"
    assert why([*steps, DIED.format(-9), "Failures:", "=" * 9, *["still here"] * 900]).kind == "killed"
    assert why([*steps, steps[0] + "\rMemory access fault by GPU node-4"]).kind == "gpu-memory-fault"


@pytest.mark.parametrize(
    ("error", "source"),
    [
        ("jax.errors.JaxRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Id: save", "save()"),
        ("tf.errors.UnavailableError: Collective ops is aborted by: /job:worker/task:1 is down", "step()"),
        ("mpi4py.MPI.Exception: MPI_ERR_PROC_FAILED: Process Failure", "comm.Allreduce(a, b)"),
        ("TimeoutError: gave up waiting for the main process", "raise TimeoutError(text)"),
        ("TimeoutError: 600 s have passed", "accelerator.wait_for_everyone()"),
    ],
)
def test_a_wait_outside_torch_points_at_the_quiet_node(why_of, error, source):
    verdict = why_of({"a.log": [*STEPS, *rank(2, raised(error, source=source))], "b.log": STEPS})
    assert (verdict.node, verdict.rank) == ("b", None)


@pytest.mark.parametrize(
    "error",
    [
        "TimeoutError: Timed out waiting for rank 5 to write the index",
        "ray.train.ReportTimeoutError: The broadcast collective timed out.\nThese ranks have not called it: [5]",
    ],
)
def test_the_rank_that_a_frameworks_time_out_names_is_blamed(why_of, error):
    verdict = why_of({"a.log": rank(2, raised(error)), "b.log": started([5])})
    assert (verdict.node, verdict.rank) == ("b", 5)


def test_a_rank_that_waited_for_its_own_data_is_still_blamed(why_of):
    error = "RuntimeError: timed out waiting for the loader's workers"
    verdict = why_of({"a.log": [*STEPS, *rank(2, raised(error))], "b.log": STEPS})
    assert (verdict.node, verdict.rank) == ("a", 2)


@pytest.mark.parametrize(
    ("lines", "sender"),
    [
        ([*raised("KeyboardInterrupt"), "TERM_OWNER: job killed by owner."], "scheduler"),
        (["=>> PBS: job killed: ncpus 58.8 exceeded limit 16 (sum)"], "scheduler"),
        (["^C[mpiexec@oak1] Sending Ctrl-C to processes as requested"], "Ctrl-C"),
    ],
)
def test_senders_other_than_slurm_are_named(why_of, lines, sender):
    assert sender in why_of({"a.log": [*STEPS, *lines]}).cause


def test_a_plugins_trail_places_an_error_that_another_framework_passes_on(why_of):
    warning = "oak1:7:8 [0] ib_plugin.c:130 NCCL WARN Unexpected state 4"
    verdict = why_of({"a.log": [warning, *raised("OSError: (External) NCCL error(3), internal error.")]})
    assert "network between the nodes: Unexpected state 4" in verdict.cause


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("track.TrackException: request to http://track.example/log failed: too many 503 responses", "server failed"),
        ("OSError: AWS Error ACCESS_DENIED during HeadObject operation", "refused the login"),
        ("hub.errors.RequestError: no access, Request id: 4f", "refused the login"),
        ("AttributeError: 'Config' object has no attribute 'rate_limit'", AT_THE_LINE),
        ("KeyError: 'ELF'", AT_THE_LINE),
    ],
)
def test_an_answer_is_told_from_a_bug_that_only_has_its_words(why_of, error, advice):
    assert advice in why_of({"a.log": raised(error)}).fix


def test_a_commands_complaint_is_outlived_once_work_begins(why_of):
    complaint = "/usr/bin/tar: cache.tar: No such file or directory"
    assert why_of({"a.log": [complaint, "Loading the data"]}) is None
    assert complaint in why_of({"a.log": [complaint, "Tue Mar 4"]}).cause


def test_a_log_that_ends_in_an_installers_cross_has_failed(why_of):
    assert "No solution" in why_of({"a.log": ["+ uv run t.py", "  × No solution for torch", "+ date", "Tue"]}).cause


@pytest.mark.parametrize(
    ("stdout", "stderr"),
    [
        ("out_oak{}.txt", "err_oak{}.txt"),
        ("output_oak{}.out", "output_oak{}.err"),
        ("output_oak{}.out", "error_oak{}.err"),
        ("out/oak{}.log", "err/oak{}.log"),
        ("out/oak{}.out", "err/oak{}.err"),
        ("oak{}.OU", "oak{}.ER"),
        ("oak{}/stdout", "oak{}/stderr"),
    ],
)
def test_two_streams_are_one_node_however_they_are_named(why_of, stdout, stderr):
    files = {stdout.format(node): STEPS for node in (1, 2)}
    files |= {stderr.format(node): raised("KeyError: 'x'") for node in (1, 2)}
    verdict = why_of(files)
    assert (verdict.node, verdict.everywhere) == ("oak1", True)


def test_a_process_that_aborts_because_a_peer_died_is_not_blamed(why_of):
    abort = "F0101 10:00:00.1 81 client.h:80] Terminating process. This most likely indicates that another task died"
    verdict = why_of({"a.log": [*STEPS, abort, "run.sh: line 3: 81 Aborted (core dumped) python"], "b.log": STEPS})
    assert (verdict.node, verdict.kind) == ("b", "peer-lost")


def test_a_remote_call_that_timed_out_only_waited(why_of):
    waited = raised("RuntimeError: RPC ran for more than set timeout", "/v/site-packages/torch/distributed/rpc/api.py")
    assert why_of({"a.log": rank(1, waited), "b.log": STEPS}).node == "b"


@pytest.mark.parametrize(
    "lines",
    [
        raised("filelock._error.Timeout: The file lock '/data/a.lock' could not be acquired."),
        raised("TimeoutError: no index.json after 60 s", source="ready.wait(60)"),
        raised("TimeoutError: /data/done did not appear in 900 s"),
        raised("RuntimeError: waited 300 s for /data/done, and timed out"),
        raised("ValueError: this rank has loaded, but there are other ranks that didn't finish"),
    ],
)
def test_a_rank_that_waited_for_a_lock_or_a_file_is_not_blamed(why_of, lines):
    verdict = why_of({"a.log": started([0]), "b.log": rank(5, lines)})
    assert (verdict.kind, verdict.rank, verdict.blameless) == ("wait-timeout", None, True)


def test_the_error_of_the_rank_that_held_a_lock_comes_before_the_wait_for_it(why_of):
    waited = raised("filelock._error.Timeout: The file lock '/data/a.lock' could not be acquired.")
    verdict = why_of({"a.log": rank(1, waited), "b.log": rank(8, raised("KeyError: 'text'"))})
    assert (verdict.node, verdict.rank, verdict.victims) == ("b", 8, ["a"])


def test_a_wait_for_a_remote_service_is_that_services_failure(why_of):
    verdict = why_of({"a.log": raised("httpx.ReadTimeout: timed out waiting for the answer")})
    assert "remote service" in verdict.fix


def test_garbage_for_a_size_is_no_lack_of_memory(why_of):
    frames = ["Traceback (most recent call last):", f'  File "{C10D}", line 4, in all_gather_object', "    resize()"]
    lines = rank(1, [*frames, "torch.OutOfMemoryError: HIP out of memory. Tried to allocate more than 1EB memory."])
    verdict = why_of({"a.log": lines})
    assert (verdict.kind, verdict.rank) == ("collective-mismatch", None)
    assert why_of({"a.log": [watchdog(1), *lines]}).kind == "collective-timeout"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("*** SIGTERM received at time=1767261600 on cpu 3 ***", "from outside by SIGTERM"),
        ("[rank: 1] Received SIGTERM: 15", "from outside by SIGTERM"),
        ("run.sh: line 4:  812 Hangup                  python train.py", "terminal closed"),
        ("Detected KeyboardInterrupt, attempting graceful shutdown ...", "Ctrl-C"),
        ("Job 'raysubmit_7' was stopped", "through Ray"),
    ],
)
def test_a_notice_of_a_signal_counts_only_if_it_cut_the_job_short(why_of, line, words):
    assert words in why_of({"a.log": [*STEPS, line]}).cause
    assert why_of({"a.log": [*STEPS[:2], line, *STEPS[2:]]}) is None
    assert why_of({"a.log": [*STEPS, "Training completed", line]}) is None
    assert why_of({"a.log": [*STEPS, *raised("KeyError: 'text'"), line]}).cause == "KeyError: 'text'"


def test_a_helper_that_the_script_stops_is_no_failure(why_of):
    assert why_of({"a.log": [*STEPS, "run.sh: line 4:  812 Terminated              amd-smi monitor"]}) is None


def test_an_error_that_follows_a_cancellation_is_no_cause(why_of):
    cancelled = CANCELLED.format("JOB 7", "")
    error = rank(2, raised("FileNotFoundError: [Errno 2] No such file or directory"))
    exited = "srun: error: oak1: task 2: Exited with exit code 1"
    assert "cancelled" in why_of({"a.log": [cancelled, *error, exited]}).cause
    assert "FileNotFoundError" in why_of({"a.log": [*error, cancelled, exited]}).cause


def test_a_warning_that_the_library_passed_all_the_way_up_is_a_failure(why_of):
    warning = "oak1:7:7 [0] graph/rings.cc:51 NCCL WARN ring 0 is odd"
    assert why_of({"a.log": [warning]}) is None
    assert "topology" in why_of({"a.log": [warning, "oak1:7:7 [0] NCCL INFO init.cc:900 -> 3"]}).cause


def test_a_bar_that_counts_on_shows_that_an_exception_was_caught(why_of):
    caught = raised("ValueError: no answer in this sample", top="score")
    bars = [f"Scoring: {count}0%|#  | {count}/10 [00:01<00:09,  1.00s/it]" for count in (2, 3)]
    assert why_of({"a.log": [*caught, *bars]}) is None
    assert why_of({"a.log": [*caught, bars[0], bars[0]]}).kind == "python-exception"


def test_the_help_below_an_error_is_no_sign_of_life(why_of):
    error = "Could not find the profile 'big'"
    assert error in why_of({"a.log": [error, "Please check its name.", "Try `list`.", "See the manual."]}).cause
    assert why_of({"a.log": [error, "Loading the small one"]}) is None


def test_a_launchers_bare_error_gives_way_to_its_workers(why_of):
    files = {"j.out": ["Error: failed to run torchrun on oak1"], "j.err": waited_for_first(3, 3)}
    assert why_of(files).kind == "collective-timeout"


def test_the_exit_code_of_a_cancelled_launcher_is_no_cause(why_of):
    lines = [*STEPS, CANCELLED.format("JOB 7", ""), "srun: error: oak1: task 0: Exited with exit code 1"]
    assert "cancelled" in why_of({"a.log": lines}).cause


def test_a_traced_script_that_exits_with_an_error_is_quoted(why_of):
    lines = ["+ echo 'give me a model'", "give me a model", "+ exit 1"]
    assert why_of({"a.log": lines}).evidence == ["give me a model"]
    assert why_of({"a.log": [*lines[:2], "+ exit 0"]}) is None


def test_the_source_of_a_traced_script_is_no_error(why_of):
    assert why_of({"a.log": ["+ bash -c '", '  test -f x || echo "ERROR: x not found"', "'"]}) is None


def test_an_import_errors_reason_is_found_below_its_advice(why_of):
    lines = raised("ImportError: \n\nREAD THIS\n\nOriginal error was: libblas.so: failed to map segment")
    assert "ulimit -v" in why_of({"a.log": lines}).fix


def test_a_bare_error_that_work_follows_is_no_failure(why_of):
    assert why_of({"a.log": ["Error: no display", "Loading the data"]}) is None
