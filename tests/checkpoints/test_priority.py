import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from orchestrator.node.checkpoints.copier import priority

COPIER = """
import os, sys, time
from orchestrator.node.checkpoints.copier.priority import give_way
for _ in range(int(sys.argv[2])):
    give_way(int(sys.argv[1]))
    time.sleep(0.11)  # the kernel allows one change in a tenth of a second
print(open("/proc/self/autogroup").read(), end="")
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/autogroup"), reason="the kernel has no autogroups")
@pytest.mark.skipif(os.nice(0) > 10, reason="the tests run at too low a priority")
def test_a_large_copy_lowers_the_copiers_own_session_and_no_other():
    def group_after(nbytes, copies):
        return subprocess.check_output([sys.executable, "-c", COPIER, str(nbytes), str(copies)], text=True)

    ours = Path("/proc/self/autogroup").read_text()
    assert group_after(1000, copies=1) == ours
    assert group_after(10**9, copies=2).endswith("nice 10\n")
    assert Path("/proc/self/autogroup").read_text() == ours


@pytest.mark.skipif(sys.platform != "linux" or os.nice(0) >= 10, reason="it needs a nice value for each thread")
def test_only_the_thread_that_copies_gives_way(monkeypatch):
    def refuse(_):
        raise PermissionError

    def copy():
        priority.give_way(10**9)
        seen.append(os.nice(0))

    monkeypatch.setattr(os, "getsid", refuse)  # so that pytest keeps its session
    before = os.nice(0)
    seen = []
    thread = threading.Thread(target=copy)
    thread.start()
    thread.join()
    assert (seen, os.nice(0)) == ([10], before)
