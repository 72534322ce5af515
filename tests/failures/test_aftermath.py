"""What follows a time-out, a cancellation or a harmless error must not be taken for the cause."""

import pytest

from .test_unseen_errors import AT_THE_LINE, C10D, CANCELLED, DIED, NCCL_ERROR, STEPS, raised, rank, watchdog, why_of

__all__ = ["why_of"]

TOLD_TO_STOP = "W0101 10:00:00.0 7 api.py:719] Received 15 death signal, shutting down workers"
LOST_A_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer"


@pytest.mark.parametrize(
    "after",
    [
        rank(1, raised("_pickle.UnpicklingError: invalid load key, 'x'.")),
        rank(1, raised("RuntimeError: found NaN in local grad norm")),
        ["srun: error: oak1: task 1: Aborted", "srun: Terminating StepId=4.0", "srun: error: oak2: task 2: Killed"],
        [
            "[rank: 1] Child process with PID 5 terminated with code -6. Forcefully terminating all other processes",
            "job.sh: line 3:  4 Killed   python train.py",
        ],
    ],
)
def test_what_follows_a_time_out_is_not_its_cause(why_of, after):
    verdict = why_of({"a.log": [*STEPS, watchdog(1), *after]})
    assert (verdict.kind, verdict.rank) == ("collective-timeout", None)


def test_an_object_that_arrives_as_garbage_is_no_damaged_file(why_of):
    error = raised("_pickle.UnpicklingError: invalid load key, 'x'.", C10D)
    error[3] = error[3].replace("in f", "in broadcast_object_list")
    verdict = why_of({"a.log": [*rank(1, error), DIED.format(1)]})
    assert (verdict.kind, verdict.rank) == ("collective-mismatch", None)


def test_a_rank_that_waited_for_workers_is_not_their_parent(why_of):
    error = raised("RuntimeError: two workers failed to arrive within 60 s")
    verdict = why_of({"a.log": [*rank(0, error), DIED.format(1)]})
    assert (verdict.kind, verdict.rank) == ("wait-timeout", None)


@pytest.mark.parametrize(
    ("reason", "kind"), [("TIME LIMIT", "time-limit"), ("PREEMPTION", "preempted"), ("NODE FAILURE", "node-lost")]
)
def test_slurms_reason_counts_though_its_signal_came_first(why_of, reason, kind):
    assert why_of({"a.log": [*STEPS, TOLD_TO_STOP, CANCELLED.format("JOB 4", f"DUE TO {reason} ")]}).kind == kind


def test_ranks_that_lose_each_other_do_not_hide_a_cancellation(why_of):
    log = [*STEPS, *rank(1, raised(LOST_A_PEER, C10D)), CANCELLED.format("JOB 4", ""), DIED.format(-6)]
    assert "scancel" in why_of({"a.log": log}).cause


def test_a_job_may_train_on_between_its_time_limit_and_the_kill(why_of):
    log = [CANCELLED.format("JOB 4", "DUE TO TIME LIMIT "), *STEPS, "srun: error: oak1: task 0: Killed"]
    assert why_of({"a.log": log}).kind == "time-limit"


def test_srun_forces_an_end_on_scancel_too(why_of):
    assert "scancel" in why_of({"a.log": ["srun: forcing job termination", CANCELLED.format("JOB 4", "")]}).cause


def test_a_worker_that_prints_on_only_quoted_a_traceback(why_of):
    quoted = [f"(Judge pid=9) {line}" for line in raised("NameError: no x")]
    assert why_of({"a.log": quoted})
    assert not why_of({"a.log": [*quoted, *(f"(Judge pid=9) problem {name}" for name in "abc")]})


def test_mpirun_may_give_the_signal_on_the_next_line(why_of):
    report = [
        "prterun noticed that process rank 3 with PID 9 on node oak1 exited on",
        "signal 11 (Segmentation fault).",
    ]
    verdict = why_of({"a.log": [*STEPS, *report]})
    assert (verdict.kind, verdict.rank) == ("crashed", 3)


@pytest.mark.parametrize(
    "end", [CANCELLED.format("JOB 4", "DUE TO JOB REQUEUE "), "job.sh: line 3:  4 Killed   python a.py"]
)
def test_an_end_counts_only_until_training_goes_on(why_of, end):
    assert why_of({"a.log": [end]})
    assert not why_of({"a.log": [end, *STEPS]})


def test_the_proxys_error_is_placed_by_what_it_served(why_of):
    message = "Socket recv failed while polling for opId=0x1"
    error = raised(f"{NCCL_ERROR}\nLast error:\n{message}")
    assert "proxy thread" in why_of({"a.log": error}).cause
    trail = [f"oak1:5:6 [0] proxy.cc:9 NCCL WARN {message}", "oak1:5:6 [0] NCCL INFO transport/p2p.cc:4 -> 3"]
    assert "P2P" in why_of({"a.log": [*trail, *error]}).cause


@pytest.mark.parametrize(
    "error",
    [
        "wandb.errors.UsageError: log in first",
        "ssl.SSLCertVerificationError: certificate verify failed",
        "datasets.exceptions.DatasetNotFoundError: 'a/b' doesn't exist on the Hub",
        "tenacity.RetryError: RetryError[<Future state=finished raised APIConnectionError>]",
        "ImportError: this needs a newer bitsandbytes",
        "sqlite3.OperationalError: unable to open database file",
    ],
)
def test_a_service_or_a_path_is_not_a_fault_at_the_line(why_of, error):
    assert AT_THE_LINE not in why_of({"a.log": raised(error)}).fix


@pytest.mark.parametrize(
    ("error", "then"),
    [
        ("Failed to read row 18", "kept 99 rows"),
        ("could not find the file /ck/latest", "    will start from random weights"),
        ("job.sh: line 3: module: command not found", "Loading the model"),
        ("ERROR services.py:1 -- Failed to start the dashboard", "INFO worker.py:2 -- Ray is up"),
        ("tar: cache: No such file or directory", "[INFO] 8 ranks"),
        ("(Judge pid=9) Error in score: no answer", "(Runner pid=3) generation ended"),
        ("oak1:5:5 [0] a.cc:9 NCCL WARN ibv_open_device failed", "oak1:5:6 [0] NCCL INFO nranks 8 - Init COMPLETE"),
    ],
)
def test_one_telling_line_shows_that_an_error_was_outlived(why_of, error, then):
    assert why_of({"a.log": [error]})
    assert not why_of({"a.log": [error, then]})


def test_a_line_with_no_keyword_may_announce_a_traceback(why_of):
    caught = raised("OSError: bad picture", top="load")
    assert why_of({"a.log": caught})
    assert not why_of({"a.log": ["skipping one picture", *caught]})


def test_what_a_traced_script_echoes_is_no_sign_of_life(why_of):
    assert "CondaError" in why_of({"a.log": ["CondaError: run conda init", "+ echo done", "done"]}).cause


@pytest.mark.parametrize("closing", [["Job finished at noon"], ["End time: 12:00", "Elapsed: 2 s", "Exit code: 0"]])
def test_a_scripts_closing_lines_are_no_sign_of_life(why_of, closing):
    error = "ERROR: the data is not staged"
    assert error in why_of({"a.log": [error, *closing]}).cause
    assert not why_of({"a.log": [error, *STEPS, *closing]})


def test_any_prefix_is_learnt_from_the_librarys_last_error(why_of):
    lines = ["ncclInternalError: Internal check failed.", "Last error:", "Too many XML nodes"]
    assert "topology" in why_of({"a.log": ["{actor:3} " + line for line in lines]}).cause


def test_a_log_and_its_err_are_one_node(why_of):
    files = {"a.log": STEPS, "a.err": [watchdog(0)], "b.log": ["up"], "b.err": raised("KeyError: 'a'")}
    assert why_of(files).node == "b"


def test_a_few_labelled_values_are_not_hosts(why_of):
    assert why_of({"a.log": ["Node: oak", "GPUs: eight", "cp: a: Permission denied"]}).node == "a"
