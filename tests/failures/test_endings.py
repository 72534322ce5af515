"""How a log ends: clean-up and closing reports are no cause, and neither is an error that the job went on after."""

import pytest

from .test_aftermath import TOLD_TO_STOP
from .test_unseen_errors import AT_THE_LINE, C10D, CANCELLED, DIED, NCCL_ERROR, STEPS, raised, rank, watchdog, why_of

__all__ = ["why_of"]

JOB_CANCELLED = CANCELLED.format("JOB 7", "")
STEP_CANCELLED = CANCELLED.format("STEP 7.1", "")
KILLED = "srun: error: oak1: task 1: Killed"
FINISHED = [*STEPS, "{'train_runtime': 5.0}"]
ORDINARY = ["mean reward 0.4", "longest answer 311", "round two"]
ACTOR_DIED = raised("ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.")
SEFF = ["Job ID: 7", "Cluster: oak", "User/Group: a/b", "State: FAILED (exit code 1)", "Nodes: 1", "Cores per node: 4"]


def test_a_kill_is_the_cause_only_if_it_came_before_the_time_out(why_of):
    time_outs = [watchdog(0), watchdog(2), watchdog(3)]
    verdict = why_of({"a.log": [*STEPS, *time_outs, KILLED]})
    assert (verdict.kind, verdict.rank) == ("collective-timeout", 1)
    assert why_of({"a.log": [*STEPS, KILLED, *time_outs]}).kind == "killed"


@pytest.mark.parametrize("signal", [TOLD_TO_STOP, "srun: Job step aborted", "mpirun: Forwarding signal 15 to job"])
@pytest.mark.parametrize("kill", [KILLED, DIED.format(-9)])
def test_a_kill_that_follows_a_signal_to_stop_is_clean_up(why_of, signal, kill):
    assert why_of({"a.log": [*STEPS, signal, kill]}).kind == "terminated"
    assert why_of({"a.log": [*STEPS, kill, signal]}).kind == "killed"


def test_sruns_word_that_it_stops_the_step_holds_for_every_labelled_task(why_of):
    lines = [f"{task}: {line}" for line in STEPS for task in (0, 1, 2)]
    lines += ["srun: error: oak2: task 2: Killed", "srun: Terminating StepId=7.0", KILLED]
    assert why_of({"a.log": lines}).node == "task 2"


def test_a_workers_silent_death_gives_way_to_the_cancellation_of_the_job_but_not_of_a_step(why_of):
    assert "scancel" in why_of({"a.log": [*STEPS, *ACTOR_DIED, JOB_CANCELLED]}).cause
    assert why_of({"a.log": [*STEPS, *ACTOR_DIED, STEP_CANCELLED]}).silent_death


def test_rays_reason_counts_only_with_an_actors_error(why_of):
    reason = "The actor is dead because it was killed by `ray.kill`."
    assert "on purpose" in why_of({"a.log": [*ACTOR_DIED, reason]}).cause
    assert why_of({"a.log": [*STEPS, reason]}) is None


def test_helpers_that_are_cancelled_after_training_are_no_failure(why_of):
    assert why_of({"a.log": [*FINISHED, STEP_CANCELLED]}) is None
    assert why_of({"a.log": [*FINISHED, "+ scancel 7", JOB_CANCELLED]}) is None
    assert why_of({"a.log": [*FINISHED, JOB_CANCELLED]}).kind == "terminated"
    assert why_of({"a.log": [*FINISHED, *STEPS, STEP_CANCELLED]}).kind == "terminated"
    assert why_of({"a.log": ["Done.", STEP_CANCELLED]}).kind == "terminated"


@pytest.mark.parametrize("error", ["job.sh: line 3: cd: /w/x: No such file or directory", "Could not find a profile"])
def test_a_schedulers_closing_report_is_no_sign_of_life(why_of, error):
    assert error in why_of({"j.out": [error, *SEFF]}).cause
    assert error in why_of({"j.out": SEFF, "j.err": [error]}).cause


def test_a_schedulers_exit_code_holds_until_a_later_job_trains(why_of):
    assert "code 3" in why_of({"a.log": ["hello", "Exited with exit code 3."]}).cause
    assert why_of({"a.log": ["hello", "Exited with exit code 3.", *STEPS]}) is None


def test_a_script_that_prints_on_has_outlived_a_small_commands_complaint(why_of):
    complaint = "mkdir: cannot create directory 'logs': File exists"
    assert why_of({"a.log": [complaint, "on oak1"]}) is None
    assert complaint in why_of({"a.log": [complaint, "Job finished at noon"]}).cause


def test_a_shallow_caught_exception_is_outlived_by_a_few_lines(why_of):
    caught = raised("KeyError: 'answer'", top="grade")
    assert why_of({"a.log": [*caught, *ORDINARY]}) is None
    assert why_of({"a.log": [*caught, ORDINARY[0]]}).kind == "python-exception"
    assert why_of({"a.log": [*caught, *ORDINARY, DIED.format(1)]}).kind == "python-exception"
    assert why_of({"a.log": [*raised("KeyError: 'answer'"), *ORDINARY]}).kind == "python-exception"


def test_a_deep_caught_exception_is_outlived_only_by_more_lines_than_a_message_has(why_of):
    heading, *frames, error = raised("KeyError: 'answer'", top="grade")
    caught = [heading, *frames, *frames, error]
    assert why_of({"a.log": [*caught, *ORDINARY]}).kind == "python-exception"
    assert why_of({"a.log": [*caught, *ORDINARY * 4]}) is None


def test_a_failed_import_that_the_job_does_without_is_no_failure(why_of):
    failed = raised("ModuleNotFoundError: No module named 'fused'")
    assert why_of({"a.log": [*failed, "falling back to plain attention"]}) is None
    assert why_of({"a.log": [*failed, "copying the results"]}).kind == "module-missing"


@pytest.mark.parametrize(("path", "is_healthy"), [("<string>", True), ("/tmp/tmpk3.py", True), ("train.py", False)])
def test_a_worker_that_prints_on_has_only_quoted_a_snippets_traceback(why_of, path, is_healthy):
    lines = ["Traceback (most recent call last):", f'  File "{path}", line 1, in <module>', "NameError: x", "score 0"]
    assert (why_of({"a.log": [f"(Judge pid=9) {line}" for line in lines]}) is None) == is_healthy


@pytest.mark.parametrize(
    ("function", "kind"), [("new_group", "collective-timeout"), ("init_process_group", "rendezvous-timeout")]
)
def test_a_stores_time_out_is_a_failed_rendezvous_only_at_the_start(why_of, function, kind):
    lines = raised("torch.distributed.DistStoreError: wait timeout after 900ms, keys: /0", C10D, top=function)
    verdict = why_of({"a.log": [*rank(1, lines), DIED.format(1)]})
    assert (verdict.kind, verdict.rank) == (kind, None)


@pytest.mark.parametrize(
    "lines",
    [
        raised("ValueError: Timeout while waiting for the shared array"),
        raised("pkg.CommTimeout: the exchange took over 900s", C10D),
        raised("RuntimeError: it ran for 900 ms before timing out", source="request.wait()"),
        raised("RuntimeError: no file after 50 tries", source="done.wait()"),
        raised("pkg.CompilerFailed: the backend raised:\nTimeout: The file lock 'k.lock' could not be acquired."),
        raised("AssertionError: rank 0 has not built the vocabulary after 600 s"),
        [
            *raised("torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([3])"),
            "Traceback (most recent call last): (RANK 3)",
            *raised("RuntimeError: Application timeout caused pair closure", C10D)[1:],
        ],
    ],
)
def test_a_wait_names_no_rank_whatever_exception_carries_it(why_of, lines):
    assert why_of({"a.log": [*rank(3, lines), DIED.format(1)]}).rank is None


def test_a_wrong_time_out_for_a_lock_is_the_ranks_own_mistake(why_of):
    assert why_of({"a.log": rank(3, raised("TypeError: the lock's timeout must be a number"))}).rank == 3


@pytest.mark.parametrize(
    ("message", "fix"),
    [
        ("nvmlDeviceGetHandleByIndex(2) failed: Unknown Error", "amd-smi"),
        ("ROCm SMI init failure No such file", "amd-smi"),
        ("Invalid rank requested : 4/4", "world size"),
        ("No algorithm/protocol available for function Broadcast with datatype ncclInt8.", "NCCL_ALGO"),
    ],
)
def test_the_librarys_error_is_placed_in_the_driver_or_a_setting(why_of, message, fix):
    assert fix in why_of({"a.log": raised(f"{NCCL_ERROR}\nLast error:\n{message}", C10D)}).fix


def test_an_exception_in_a_packages_import_is_no_fault_of_the_users_line(why_of):
    heading, *frames, error = raised("AttributeError: no such flag")
    package = '  File "/v/site-packages/pkg/__init__.py", line 2, in <module>'
    assert "pip check" in why_of({"a.log": [heading, *frames, package, error]}).fix
    assert AT_THE_LINE in why_of({"a.log": [heading, *frames, package, *frames, error]}).fix
    runpy = '  File "<frozen runpy>", line 88, in _run_code'
    assert AT_THE_LINE in why_of({"a.log": [heading, runpy, package, error]}).fix


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("SystemError: <built-in function f> returned NULL without setting an exception", "compiled extension"),
        ("fsspec.exceptions.FSTimeoutError: in a worker", "remote service"),
        ("OSError: ('curl -s -L http://data.example/1.tar',): exit 56", "remote service"),
    ],
)
def test_extensions_and_downloads_are_origins_too(why_of, error, fix):
    assert fix in why_of({"a.log": raised(error)}).fix
