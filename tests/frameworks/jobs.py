"""Inventories for real frameworks on the test hosts."""

import json
import shlex

from tests.templates.kit import provided

SUMS = [(f"What is {number}+{number}?", f"It is {2 * number}.") for number in range(64)]
MESSAGES = "".join(
    json.dumps({"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}) + "\n"
    for asked, answer in SUMS
)
INSTRUCTIONS = "".join(
    json.dumps({"instruction": asked, "input": "", "output": answer}) + "\n" for asked, answer in SUMS
)
PATIENCE = 600


def write_job(cluster, framework, template, files, *, env=(), nodes=None, **job):
    """`files` are synced into the workdir, `job` in each host's own home."""
    for name, text in files.items():
        cluster.write(name, text)
    return cluster.inventory(
        nodes=nodes,
        job={
            "template": template,
            "workdir": "~/job",
            "sync": list(files),
            "setup": f"source {shlex.quote(str(provided(framework)))}/bin/activate",
            "env": {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", **dict(env)},
            **job,
        },
    )


def tuning(**params):
    return {"model": str(provided("model")), "dataset": "train.jsonl", "output_dir": "out", "cpu": True, **params}


def trainer_state(host, step):
    return json.loads((host.home / f"job/out/checkpoint-{step}/trainer_state.json").read_text())
