"""The hook must never be noticed by the job."""

import gc
import json
import os
import socket
import subprocess
import sys

import pytest

from benchmarks.stacks import LOOPS, Outcome, dump_repeatedly
from orchestrator.node.supervise.job.arming import HOOK_FOLDER
from tests.support import CHECKOUT

# Stands in for a GPU build, with PyTorch's names: it notes each reading of entries.
FAKE_TORCH = """
import json, sys, types
import torch._C
c10d, native = types.ModuleType("c10d"), types.ModuleType("native")
c10d.is_initialized, c10d.get_rank, c10d.get_world_size = lambda: True, lambda: 1, lambda: 2
c10d._world = types.SimpleNamespace(pg_names={"group": "0"}, pg_group_ranks={"group": {0: 0, 1: 1}})
polls, readings = [], []
def dump(entries, only_active):
    (readings if entries else polls).append(1)
    counters = {"last_enqueued_collective": str(len(polls) + 1), "last_completed_collective": str(len(polls))}
    return json.dumps({"pg_status": {"0": counters}})
native._dump_nccl_trace_json = dump
sys.modules.update({"torch.distributed.distributed_c10d": c10d, "torch._C._distributed_c10d": native})
"""


@pytest.fixture
def python(tmp_path):
    """Runs a program under the hook, and returns what it printed and what the supervisor was told."""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text(FAKE_TORCH)
    (tmp_path / "torch" / "_C.py").touch()
    name = f"orch-test/{os.urandom(8).hex()}"

    def run(program, **env):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
            inbox.bind(f"\0{name}")
            env = {"PYTHONPATH": f"{HOOK_FOLDER}:{tmp_path}", "ORCH_SUPERVISOR": f"{name} token", **env}
            done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=60)
            assert (done.returncode, done.stderr) == (0, "")
            inbox.setblocking(False)
            told = []
            try:
                while True:
                    told.append(json.loads(inbox.recv(1 << 16).removeprefix(b"token ")))
            except BlockingIOError:
                return done.stdout.split(), told

    return run


THREADS = "import os; print(len(os.listdir('/proc/self/task')))"
SOME_POLLS = "import time\nwhile len(torch.polls) < 6: time.sleep(0.05)\n"


def test_it_neither_imports_torch_nor_starts_a_thread_by_itself(python):
    assert python(f"{THREADS}; import sys; print('torch' in sys.modules)") == (["1", "False"], [])


def test_only_torchruns_own_process_searches_less_for_garbage(tmp_path):
    program = "import gc, os; os.fork() and os.wait(); print(gc.get_threshold()[0])"

    def thresholds(name):
        (tmp_path / name).write_text(program)
        output = subprocess.check_output([sys.executable, tmp_path / name], env={"PYTHONPATH": HOOK_FOLDER})
        return [int(word) for word in output.split()]

    usual = gc.get_threshold()[0]
    assert thresholds("train.py") == [usual, usual]
    assert thresholds("torchrun") == [usual, 1_000_000]  # a forked child's, and its own


def test_it_can_be_turned_off(python):
    program = f"import torch; {THREADS}; print(os.environ.get('TORCH_NCCL_TRACE_BUFFER_SIZE'))"
    assert python(program, ORCH_WATCH_COLLECTIVES="0") == (["1", "None"], [])
    assert python(program, TORCH_FR_BUFFER_SIZE="9")[0] == ["2", "None"]


def test_it_reads_no_entry_while_a_gpu_is_busy_and_a_ranks_children_say_nothing(python):
    child = f"if not os.fork():\n    {THREADS}; sys.stdout.flush(); os._exit(0)\nos.wait()\n"
    printed, told = python(f"import os, sys, torch\n{child}{SOME_POLLS}print(len(torch.readings), os.getpid())")
    assert printed[:2] == ["1", "0"]
    assert {(news["rank"], news["pid"]) for news in told} == {(1, int(printed[2]))}


CAPTURES = """
import sys, time, types, torch
class CUDAGraph:
    def capture_begin(self): pass
    def capture_end(self): pass
sys.modules["torch.cuda.graphs"] = types.SimpleNamespace(CUDAGraph=CUDAGraph)
while not hasattr(CUDAGraph.capture_begin, "__wrapped__"): time.sleep(0.05)
graph = CUDAGraph()
graph.capture_begin()
def idle(entries, only_active):
    (torch.readings if entries else torch.polls).append(1)
    return '{"pg_status": {"0": {"last_enqueued_collective": "1", "last_completed_collective": "1"}}}'
torch.native._dump_nccl_trace_json = idle
while len(torch.polls) < 20: time.sleep(0.05)
print(len(torch.readings))
graph.capture_end()
while not torch.readings: time.sleep(0.05)
"""


@pytest.mark.slow
def test_it_reads_no_entry_until_a_graph_has_been_captured(python):
    assert python(CAPTURES)[0] == ["0"]


ASKER = """
import os, time
from orchestrator.node import frames
from orchestrator.node.runtime import stacks
time.sleep(0.3)
print(frames.main_thread(stacks.collect([os.getppid()])[0].text)[0].function, flush=True)
os.write(int(os.environ["DONE"]), b"!")
"""
# The job goes on to call `stuck`, while another process asks it for its stack, and then writes to `done`.
ASK = f"""
import ctypes, os, select, subprocess, sys, threading
done, tell = os.pipe()
env = dict(PYTHONPATH={str(CHECKOUT)!r}, DONE=str(tell))
subprocess.Popen([sys.executable, "-c", {ASKER!r}], env=env, pass_fds=[tell])
holding_gil, without_gil = ctypes.PyDLL(None), ctypes.CDLL(None)
until_done = (ctypes.c_int * 2)(done, select.POLLIN), 1, -1
"""


@pytest.mark.parametrize("library", ["holding_gil", "without_gil"])
def test_asking_for_stacks_interrupts_no_call_of_a_ranks(python, library):
    stuck = f"def stuck(): return {library}.poll(*until_done)"  # any signal would make it return -1
    assert python(f"import torch\n{SOME_POLLS}{ASK}{stuck}\nprint(stuck())")[0] == ["stuck", "1"]


@pytest.mark.parametrize("start", ["", f"import torch\n{SOME_POLLS}"], ids=["plain", "torch"])
def test_a_rank_that_spins_with_the_gil_shows_its_line(python, start):
    spin = "1 in map(holding_gil.poll, *map(itertools.repeat, (until_done[0], 1, 0)))"  # runs no bytecode
    assert python(f"{start}{ASK}import itertools\ndef stuck(): {spin}\nstuck()")[0] == ["stuck"]


def test_a_python_without_the_thread_shows_its_line_from_inside_a_long_call(python):
    stuck = "def stuck(): return without_gil.read(done, ctypes.create_string_buffer(1), 1)"
    assert python(f"{ASK}{stuck}\nprint(stuck())")[0] == ["stuck", "1"]


def test_a_file_that_takes_the_number_of_one_of_the_hooks_is_left_alone(python):
    program = f"""
import os, signal, torch
os.closerange(3, 64)
files = [os.memfd_create("mine") for _ in range(8)]
for file in files:
    os.pwrite(file, b"mine", 0)
signal.raise_signal(signal.SIGRTMIN + 7)
{SOME_POLLS}print(*(os.read(file, 99).decode() for file in files))
"""
    assert python(program)[0] == ["mine"] * 8


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_a_busy_loop_with_other_threads_survives_many_dumps(loop):
    assert dump_repeatedly(sys.executable, loop, dumps=600) == Outcome(dumps=600, without_stack=0, exit_code=None)


def test_a_recorder_that_raises_or_a_supervisor_that_is_gone_goes_unnoticed(python):
    raises = "torch.native._dump_nccl_trace_json = lambda *_: torch.polls.append(1) or 1 / 0"
    assert python(f"import torch\n{raises}\n{SOME_POLLS}print('done')") == (["done"], [])
    assert python(f"import torch\n{SOME_POLLS}print('done')", ORCH_SUPERVISOR="gone token") == (["done"], [])
