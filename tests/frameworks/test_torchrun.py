import re

from tests.support import VENV_SETUP

SCRIPT = """
import sys, torch.distributed as dist
dist.init_process_group("gloo")
print(f"rank {dist.get_rank()}/{dist.get_world_size()} got {sys.argv[1:]}")
dist.destroy_process_group()
"""


def test_the_torchrun_template_joins_two_hosts(make_cluster):
    cluster = make_cluster(2)
    cluster.write("train.py", SCRIPT)
    cluster.inventory(job={"setup": VENV_SETUP, "workdir": "~/job", "sync": ["train.py"]})
    missing = cluster.orch("up", "--template", "torchrun", "--", "trian.py").expect(3)
    assert "gpu[01-02]: params.script: there is no trian.py" in missing.stderr
    done = cluster.orch("up", "--template", "torchrun", "--", "train.py", "$HOME two").expect(0)
    assert sorted(re.findall("rank .*", done.stdout)) == [f"rank {rank}/2 got ['$HOME two']" for rank in (0, 1)]
