"""Shell text that was written on several lines without YAML's `|`.

YAML folds such lines into one. That is right for a long command with its flags on the following lines, and wrong for
a pasted script, whose second command would become arguments of its first. So each line break is judged by the words
around it. A continued command is joined, and what may be a new command is refused with its line.
"""

import itertools
import os
import re

from orchestrator.inventory.yamlfile import Item, WrittenLine
from orchestrator.shell_text import comment_is_open, is_inside_brackets, quote_is_open, simple_commands

_WRAP_COLUMN = 80  # where PyYAML and formatters break a long value
_LONGEST_JUDGED = 65_536  # nobody pastes more, and each break costs a reading of the text before it
_SHELL_WORDS = re.compile(
    r"export|source|\.|cd|set|unset|ulimit|umask|eval|exec|trap|echo|printf|if|then|else|elif|fi|for|while|do|done"
)
_ENGLISH_WORDS = ("if", "then", "else", "for", "while", "do", "done", "set", "eval")
_PROGRAMS = re.compile(
    r"(python|pip)[\d.]*|torchrun|deepspeed|accelerate|mpirun|mpiexec|swift|llamafactory-cli|ray|uv|conda|module|"
    r"bash|sh|git|make|mkdir|cp|mv|rm|ln|ls|cat|touch|sleep|sudo|env|wget|curl|tar|nvidia-smi|rocm-smi"
)
_RUNS_ANOTHER_PROGRAM = re.compile(
    r"env|exec|nohup|time|timeout|sudo|nice|stdbuf|numactl|taskset|xargs|mpirun|mpiexec|srun|horovodrun|nsys|ncu|"
    r"rocprof\w*|gdb|strace|docker|podman|apptainer|singularity"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_ENDS_UNFINISHED = re.compile(r"(?:[&|;({<>]|%\}|(?:^|;)\s*(?:then|do|else))$", re.MULTILINE)
_STARTS_AS_CONTINUATION = re.compile(r"[-&|;<>)]|\d>|\{[{%]")
_BARE_WORD = re.compile(r"[A-Za-z_][\w-]*|\[\[?|\(.*")
_SCRIPT_PATH = re.compile(r"(?:\.{1,2}/|~/|/|\$\{?\w+\}?/)(?:\S*/)?[^./]+|\S+\.sh|\./\S+\.py")


def shell_text(item: Item, key: str, *, only_arguments: bool = False) -> str:
    """Returns the text as the shell should get it. With `only_arguments`, no line can start a command."""
    text = item.text(key)
    if len(text) > _LONGEST_JUDGED:
        return text
    only_arguments = only_arguments or text.startswith("-")
    lines = item.written_lines()
    if not lines:
        return text

    position = text.find(lines[0].text) + len(lines[0].text)
    joined = text[:position]
    for above, line in itertools.pairwise(lines):
        start = text.find(line.text, position)
        if start < 0:  # an unusual line break inside the value
            return text
        gap = text[position:start]
        position = start + len(line.text)
        if gap == " " and _ends_with_backslash(joined):
            joined = joined[:-1].rstrip(" ")
        elif gap == " " and not only_arguments and _starts_a_command(joined, above, line):
            what = f"YAML would join this line of {key} to the one above, as if they were one command"
            fix = (
                f"Write `{key}: |`, with the lines indented below it. If it is one command, end the line above with \\."
            )
            raise item._replace(line=line.number).mistake(what, fix)
        elif "\n" in gap and line.number == above.number + 1 and _is_stranded_flag(joined, line):
            gap = " "
        joined += gap + line.text
    return joined + text[position:]


def _ends_with_backslash(text: str) -> bool:
    backslashes = len(text) - len(text.rstrip("\\"))
    return backslashes % 2 == 1 and not comment_is_open(text)


def _is_stranded_flag(before: str, line: WrittenLine) -> bool:
    """True for a flag that `>` has left on a line of its own, because it is indented further than its command."""
    if not line.text.startswith("-") or before.endswith("\\") or "<<" in before:
        return False
    return not (quote_is_open(before) or comment_is_open(before) or is_inside_brackets(before))


def _starts_a_command(before: str, above: WrittenLine, line: WrittenLine) -> bool:
    """True if `line` may be meant as a command of its own, after the text `before` it."""
    if line.text.startswith("#"):
        return False
    if comment_is_open(before):
        return True
    if quote_is_open(before) or is_inside_brackets(before):
        return False
    if _ENDS_UNFINISHED.search(before.rpartition("\n")[2]) or _STARTS_AS_CONTINUATION.match(line.text):
        return False
    commands = simple_commands(before)
    if not commands:
        return False
    command = list(itertools.dropwhile(_ASSIGNMENT.fullmatch, commands[-1]))
    word = line.text.split()[0]
    is_full_line = above.width + 1 + len(word) > _WRAP_COLUMN

    if _was_wrapped_by_a_library(above) and (not command or word in _ENGLISH_WORDS):
        return False
    if word == ".":
        return line.text != "." and command[:1] not in (["pip"], ["cp"])
    if _SHELL_WORDS.fullmatch(word):
        return bool(command) or word not in ("exec", "echo", "printf")
    if _awaits_a_program(command):
        return False
    if _PROGRAMS.fullmatch(os.path.basename(word)):
        return not (is_full_line and _takes_any_word(command))
    if _ASSIGNMENT.fullmatch(word):
        if command[0] == "export":
            return not all(_ASSIGNMENT.fullmatch(each) for each in simple_commands(line.text)[0]) and not is_full_line
        return word.partition("=")[0].isupper() and not is_full_line
    if is_full_line:
        return False
    if command[0] in ("cd", "source", ".", "set", "export", "ulimit", "conda") and command[1:]:
        return True
    if command[-1].startswith("-") and "=" not in command[-1]:  # the line holds that flag's value
        return False
    return bool(command[1:] and (_BARE_WORD.fullmatch(word) or _SCRIPT_PATH.fullmatch(word)))


def _was_wrapped_by_a_library(line: WrittenLine) -> bool:
    """True if the line ends where PyYAML would end it: after the first word that passes its margin."""
    last_word = line.text.split()[-1]
    return line.width - len(last_word) - 1 <= _WRAP_COLUMN < line.width


def _awaits_a_program(command: list[str]) -> bool:
    """True for variables alone, and for a wrapper such as `numactl -N 0` that has not named its program yet."""
    if not command:
        return True
    if any(_PROGRAMS.fullmatch(os.path.basename(word)) and not _is_wrapper(word) for word in command[1:]):
        return False
    return _is_wrapper(command[0]) or command[1:2] == ["run"] or command[-1].replace("_", "-") == "--no-python"


def _is_wrapper(word: str) -> bool:
    return bool(_RUNS_ANOTHER_PROGRAM.fullmatch(os.path.basename(word)))


def _takes_any_word(command: list[str]) -> bool:
    """True where a program's name is a likely argument, as in `--launcher deepspeed` and `pip install accelerate`."""
    return command[-1].startswith("-") or command[-1] == "install" or not command[1:]
