"""A command or `setup` on several lines runs as it was meant, or is refused with its line."""

import textwrap

import pytest
import yaml

from orchestrator.errors import InputError
from orchestrator.shell_text import simple_commands
from orchestrator.templates import catalog

HEAD = "nodes: [a]\njob:\n"
TRAIN = ["python3", "train.py", "--lr", "3e-4"]


@pytest.mark.parametrize(
    "written",
    [
        "python3 train.py \\\n    --lr 3e-4",
        "python3 train.py \\  \n    --lr \\\n    3e-4",
        "\n    python3 \\\n    train.py\\\n    --lr 3e-4",
        "'python3 train.py \\\n    --lr 3e-4'",
        '"python3 train.py \\\n    --lr 3e-4"',
        '"python3 train.py \\\\\n    --lr 3e-4"',
        ">\n    python3 train.py \\\n    --lr 3e-4",
        ">-\n    python3 train.py \\\n      --lr 3e-4",
        ">\n    python3 train.py\n      --lr 3e-4",
        "&shared python3 train.py \\\n    --lr 3e-4  # é",
        "|\n    python3 train.py \\\n      --lr 3e-4",
        "|\n    python3 train.py \\  \n      --lr 3e-4",
        "python3 train.py \\   --lr 3e-4",
        "python3 train.py\n    --lr 3e-4",
        ">-\n    python3\n    train.py\n    --lr\n    3e-4",
    ],
)
def test_a_continued_command_keeps_its_flags(read, written):
    assert simple_commands(read(f"{HEAD}  command: {written}\n").job.command) == [TRAIN]


@pytest.mark.parametrize(
    "lines",
    [
        ["cd x &&", "python train.py", "| tee log"],
        ["source venv/bin/activate;", "export A=1"],
        ["torchrun", "--nproc-per-node 8", "train.py", "--bf16", "--name", "first"],
        ["A=1", "B=2", "python train.py", "trainer.lr=1", "+seed=2"],
        ["numactl -N 0", "python train.py"],
        ["uv run", "torchrun train.py"],
        ["llamafactory-cli train", "examples/lora.yaml"],
        ["export A=1", "B=2"],
        ["python -c 'import os;", "print(1)'"],
        ["for n in 1 2; do", "echo $n;", "done"],
    ],
)
@pytest.mark.parametrize("style", ["", ">-"])
def test_a_command_that_was_folded_on_purpose_is_joined(read, lines, style):
    written = textwrap.indent("\n".join(lines), "    ")
    assert read(f"{HEAD}  command: {style}\n{written}\n").job.command == " ".join(lines)


@pytest.mark.parametrize(
    "lines",
    [
        ["source activate.sh", "export PRECISION=bf16"],
        ["set -e", "prepare data"],
        ["cd project", "./train.sh"],
        ["python prepare.py --fast", "python train.py"],
        ["export A=1", "torchrun train.py"],
        ["export A=1", "B=2 torchrun train.py"],
        ["module load rocm", "LR=1"],
        ["hostname", "date"],
        ["./prepare.sh", "./train.sh"],
        ["python train.py --bf16", "notify me"],
        ["export PATH=" + "/a/long/path:" * 9, "mytool train"],
        ["mytool prepare", "mytool train"],
        ["time python prepare.py", "python train.py"],
        ["pip install " + "package " * 12 + "last", "python train.py"],
    ],
)
@pytest.mark.parametrize("form", ["\n{}", ">\n{}", "'\n{}'", '"\n{}"'])
@pytest.mark.parametrize("key", ["command", "setup"])
def test_a_second_command_is_refused_with_its_line(refusal, key, form, lines):
    message = refusal(f"{HEAD}  {key}: " + form.format(textwrap.indent("\n".join(lines), "    ")) + "\n")
    assert message.startswith("inventory.yml:5: ") and f"`{key}: |`" in message


@pytest.mark.parametrize(
    "written",
    [
        ">\n    # the first try\n    python3 train.py",
        "python3 train.py \\\n    # --lr 1 \\\n    --lr 2",
        "\n    python3 train.py \\\n--lr 2",
    ],
)
def test_a_comment_or_a_lost_indentation_gets_the_same_advice(refusal, written):
    message = refusal(f"{HEAD}  command: {written}\n")
    assert message.startswith("inventory.yml:5: ") and "`command: |`" in message


@pytest.mark.parametrize(
    "command",
    [
        "cd /data && A=1 python train.py --launcher deepspeed --out /data/out name first && echo all is well",
        "set -e\nexport A='it is so'\npython train.py \\\n  --lr 1 --data /some/long/path/to/data --note \"é\tb c\"\n",
    ],
)
def test_whatever_a_yaml_library_wrapped_reads_back_the_same(read, command):
    for padding in range(80):
        padded = f"X={'x' * padding} {command}"
        assert read(yaml.safe_dump({"nodes": ["a"], "job": {"command": padded}})).job.command == padded


def test_job_files_and_ansible_variables_follow_the_same_rules(read, refusal, write):
    write("command: python3 train.py \\\n  --lr 3e-4\n", "job.yml")
    assert read("nodes: [a]", job_file="job.yml").job.command.split() == TRAIN
    write("orch_job:\n  setup:\n    cd x\n    export A=1\n", "group_vars/all.yml")
    assert refusal("[gpu]\na\n", "hosts.ini").startswith("group_vars/all.yml:4: ")


@pytest.mark.parametrize("style", ["", "|", ">"])
def test_extra_arguments_lose_their_backslashes(read, style):
    job = read(f"{HEAD}  template: torchrun\n  command: {style}\n    train.py \\\n    --lr 3e-4\n").job
    assert job.command == ("train.py", "--lr", "3e-4")


def test_a_template_follows_the_same_rules(write):
    write("command: python3 train.py \\\n  --lr 3e-4\n  {{ args }}\n", "mine.yml")
    assert catalog.load("mine.yml", ".", {}).command.source == "python3 train.py --lr 3e-4 {{ args }}"
    write("command:\n  cd x\n  python3 train.py\n", "other.yml")
    with pytest.raises(InputError, match="other.yml:3: YAML would join"):
        catalog.load("other.yml", ".", {})


@pytest.mark.parametrize("above", ["--seed 1", "# --seed 1 \\"])
def test_a_flag_that_lost_its_backslash_is_refused(refusal, above):
    message = refusal(f"{HEAD}  command: |\n    python3 train.py \\\n    {above}\n    --lr 3e-4\n")
    assert message.startswith("inventory.yml:6: the shell would take --lr for a command")


@pytest.mark.parametrize(
    "text", ["A=(\n  --lr 1\n)\nrun\n", "cat <<END\n--lr \\ \nEND\n", "echo 'a\n--b \\ --c' my\\ file\n"]
)
def test_flags_and_backslashes_that_are_data_stay(read, text):
    assert read(f"{HEAD}  command: |\n{textwrap.indent(text, '    ')}").job.command == text
