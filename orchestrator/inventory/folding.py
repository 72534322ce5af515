"""Shell text that was written on several lines without YAML's `|`.

YAML folds such lines into one. That is right for a long command with its flags on the following lines, and wrong for
a pasted script, whose second command would become arguments of its first. So each line break is judged by the words
around it. A continued command is joined, and what may be a new command is refused with its line.
"""

import itertools
import os
import re

from orchestrator.inventory.yamlfile import Item, WrittenLine
from orchestrator.shell_text import (
    comment_is_open,
    is_inside_brackets,
    quote_is_open,
    simple_commands,
    without_stray_backslashes,
)

_WRAP_COLUMN = 80  # where PyYAML and formatters break a long value
_MOST_LINES = 500  # each break costs a reading of the text before it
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
_TAKE_FEW_ARGUMENTS = ("cd", "source", ".", "set", "export", "ulimit")
_NEEDS_AN_ARGUMENT = re.compile(
    r"(python|pip)[\d.]*|bash|sh|source|cd|torchrun|deepspeed|accelerate|swift|megatron|llamafactory-cli|ray|uv|"
    r"conda|install|launch"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_ENDS_UNFINISHED = re.compile(r"(?:[&|;({<>]|%\}|(?:^|;)\s*(?:then|do|else))$", re.MULTILINE)
_STARTS_AS_CONTINUATION = re.compile(r"[-&|;<>)]|\d>|\{[{%]")
_BARE_WORD = re.compile(r"[A-Za-z_][\w-]*|\[\[?|\(.*")
_SCRIPT_PATH = re.compile(r"(?:\.{1,2}/|~/|/|\$\{?\w+\}?/)(?:\S*/)?[^./]+|\./\S+\.py")


def shell_text(item: Item, key: str, *, only_arguments: bool = False) -> str:
    """Returns the text as the shell should get it. With `only_arguments`, no line can start a command."""
    return without_stray_backslashes(_unfolded(item, key, only_arguments))


def refuse_stranded_flags(item: Item, text: str) -> None:
    """Refuses a flag that starts a line after one with no backslash. The job would run without it, and then fail."""
    if re.search(r"<<|=\(|\bcase\s", text):  # such lines are data in these
        return
    for words in simple_commands(text)[1:]:
        flag = re.fullmatch(r"(--\w[\w.-]*)(=.*)?", words[0])
        start = flag and re.search(rf"^[ \t]*{re.escape(flag[1])}\b", text, re.MULTILINE)
        if flag and start:
            if item.line and not item.folded:
                item = item._replace(line=item.line + 1 + text.count("\n", 0, start.start()))
            fix = "End the line above with \\, and leave no comment or empty line between them."
            raise item.mistake(f"the shell would take {flag[1]} for a command of its own", fix)


def _unfolded(item: Item, key: str, only_arguments: bool) -> str:
    text = item.text(key)
    only_arguments = only_arguments or text.startswith("-")
    lines = item.written_lines()
    if not lines:
        return text
    if len(lines) > _MOST_LINES:
        raise item.mistake(f"{key} has more than {_MOST_LINES} lines", f"Write `{key}: |`, or put them in a script.")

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
        elif gap == " " and not (only_arguments or above.is_continued) and _starts_a_command(joined, above, line):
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
    word = line.text.split()[0]
    wrapped_by_library = _was_wrapped_by_a_library(above)
    if "#" in before and comment_is_open(before):
        looks_like_code = _SHELL_WORDS.fullmatch(word) or _PROGRAMS.fullmatch(word) or re.search("[=/]|^-", word)
        return bool(looks_like_code) or not wrapped_by_library
    if _STARTS_AS_CONTINUATION.match(line.text) or _ENDS_UNFINISHED.search(before.rpartition("\n")[2]):
        return False
    if quote_is_open(before) or is_inside_brackets(before):
        return False
    commands = simple_commands(before)
    if not commands:
        return False
    command = list(itertools.dropwhile(_ASSIGNMENT.fullmatch, commands[-1]))
    is_full_line = wrapped_by_library or above.width <= _WRAP_COLUMN < above.width + 1 + len(word)

    if wrapped_by_library and (not command or word in _ENGLISH_WORDS):
        return False
    if word == ".":
        return line.text != "." and command[:1] not in (["pip"], ["cp"])
    if _SHELL_WORDS.fullmatch(word):
        return bool(command) or word not in ("exec", "echo", "printf")
    if _awaits_a_program(command):
        return False
    if _PROGRAMS.fullmatch(os.path.basename(word)):
        return not (is_full_line and _takes_any_word(command))
    if wrapped_by_library:
        return command[0] in ("export", "cd") and bool(command[1:]) and not _ASSIGNMENT.fullmatch(word)
    if _ASSIGNMENT.fullmatch(word):
        if command[0] == "export":
            return not all(_ASSIGNMENT.fullmatch(each) for each in simple_commands(line.text)[0])
        return word.partition("=")[0].isupper() and not command[-1].startswith("-")
    return _is_unknown_program(command, line.text.split(), is_full_line)


def _is_unknown_program(command: list[str], words: list[str], is_full_line: bool) -> bool:
    """True if a line's `words` may be a program of the user's, and not more arguments of the `command` above."""
    if command[0] in _TAKE_FEW_ARGUMENTS and command[1:]:
        return True
    if _NEEDS_AN_ARGUMENT.fullmatch(os.path.basename(command[-1])):
        return False
    if words[0].endswith(".sh"):
        return not (command[0] in ("bash", "sh") and command[-1].startswith("-"))
    if is_full_line:
        return False
    if command[-1].startswith("-") and "=" not in command[-1]:  # the line may hold that flag's value
        return bool(_BARE_WORD.fullmatch(words[0]) and words[1:] and _BARE_WORD.fullmatch(words[1]))
    return bool(_BARE_WORD.fullmatch(words[0]) or _SCRIPT_PATH.fullmatch(words[0]))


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
