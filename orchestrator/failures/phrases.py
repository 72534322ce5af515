"""Patterns for what a line with no signature sounds like: a warning, an error, work that goes on, or the end."""

import re

# The process says that it carries on after an error.
GOES_ON = re.compile(
    r"\b(?i:retrying|will retry|skipping|skipped(?! iter)|fall(?:ing|s)? back|ignoring|ignored|continuing)\b"
    r"|\b(?:safe(?:ly| to)|can|may|please) ignore\b|\bharmless\b|\b(?i:non-?fatal)\b"
    r"|[,;] using \S"
)
WARNING = re.compile(
    r"[Ww]arning|WARNING|(?<!NCCL )\bWARN\b|(?:^|[\[ :])W(?:\d{3,4} \d| \w+\.cpp| 20\d\d-)|willRetry=1"
    r"|\d W \d+ \d+\] "
)
# Any mention of an error, however mild.
ERROR = re.compile(
    r"(?i)\b(?:error|fatal|panic(?:ked)?|failed|cannot|could not|unable to|denied|not found|no such file)\b|what\(\):"
    r"|terminate called without"
)
# A process does not go on after these.
FATAL = re.compile(
    r"\bFATAL\b|(?:^|\W)(?:Fatal|[Ff]atal [Ee]rror)(?::| in P?MPI_)|what\(\):|terminate called without"
    r"|Check failed: |panicked at"
    r"|Assertion .* failed|MPI_ABORT was invoked|\*\*\* An error occurred in MPI_"
    r"|: command not found|: exec format error|error while loading shared libraries"
    r"|: line \d+: (?:\S+: unbound variable|syntax error near|unexpected EOF)"
    r"|^\[?F\d{3,4} \d|^Error: (?!\d+\.\d+$)"
    r"|(?:[Ff]ailed|[Ee]rror)[,.;] (?:[Ee]xiting|[Aa]borting)\b"
    r"|\b(?:free|malloc|realloc|munmap_chunk)\(\): |double free or corruption|corrupted (?:size vs|double-linked)"
)
# A process may go on after these, so they count only at the end of a log.
SERIOUS = re.compile(
    r"(?<!=)\b(?:ERROR|CRITICAL)\b(?!.{0,20}\bINFO:)|^(?:\S+: )?(?:[Ee]rror|Failed(?! to parse)|FAILED)\b[: ]"
    r"|\w(?:Error|Exception): (?!\d+\.\d+$)"
    r"|NCCL WARN .{0,500}[Ff]ail|\[E\d* [\d:. ]*\w+\.cpp|^\S+: .*(?:Permission denied|No such file or directory)"
    r"|^ *× \w"  # uv and pip
    r"|(?:^|\W)fatal: |[,.;] giving up\W*$|[,.;] [Aa]borting\W*$|\[ERR\] "
)
# An error about one of many items counts only as a log's very last line.
ABOUT_ONE_ITEM = re.compile(r"(?i)\b(?:row|sample|example|item|record|image|prompt|document) #?\d+\b")
# The complaint of a small command with which a script prepares or tidies up.
FROM_A_UTILITY = re.compile(r"(?:cat|chmod|chown|cp|df|du|find|grep|head|ln|ls|mkdir|mv|rm|rmdir|sed|tail|touch): ")
BEGINS_WORK = re.compile(r"(?:\[[^\]]*\] ?)*(?:Load|Download|Start|Launch|Initiali[sz]|Build|Prepar|Tokeniz)ing\b")
# These count only as the last words of a log in which no training has begun.
GIVES_UP = re.compile(
    r"^\w+(?:NotFound|Failed|Failure|Invalid|Denied)\w*: |^\S+: line \d+: (?!kill|echo|warning)\S"
    r"|(?i:\b(?:could ?not|couldn't|cannot|can't|unable to|failed to) (?!parse)\w|\bdoes not exist\b|\bnot found\b"
    r"|\bno such file|\b(?:access|permission) denied|\bhas detected the following error|\bis (?:not set|required)\W*$)"
)
# The rest of such a line says what the program does about it.
MAKES_DO = re.compile(
    r"(?i)[,.;:-] +(?:so |will |now )?(?:\w+ing|use|default)\b|\b(?:will|may|instead|disabled|optional)\b"
    r"|found: 0\b"
)
# The help that a program prints below its error, which is no sign that anything went on.
ADVICE = re.compile(
    r"(?:Please|Also|Try|See|Use|Run|Check|Make sure|Did you mean|Set the|You (?:may|can|must|need)|It is also"
    r"|To [a-z]+|For more|If (?:you|this)|Hint|Usage|usage:)\b[ :]*(?:[a-z'\"`]|$)"
)
# What a shell prints under `set -x`, before it runs each command. That may be a script of many lines.
SHELL_TRACE = re.compile(r"""\++(?: |\S*:\d+\S* )|[^:]{0,200}\becho ["']""")
SCRIPT_FAILS = re.compile(r"\+ exit [1-9]\d?$")
STARTS_A_PROGRAM = re.compile(r"[ /](?:python[\d.]*|torchrun|srun|mpirun|deepspeed|accelerate|swift|ray|vllm) ")
# A logger's prefix at the level of an error.
LOGGED_ERROR = re.compile(r"\bERROR\b|(?:^|[\[ :])E\d{3,4} \d|\[(?:error|E)\]")
LOGGED_INFO = re.compile(r"\bINFO\b")
# What a process says when it ends of an error that it has caught.
WINDS_UP = re.compile(
    r"(?i)shut(?:ting)? ?down|clean(?:ing)?.?up|\b(?:exit|abort|terminat|stopp|kill|destroy|crash)|emergency|giving up"
)
# What a dying process and its launcher print, which is therefore no sign of life.
AFTERMATH = re.compile(
    r"\s|$|frame #|wandb:|[-=*]{5}|\[?[EWI]\d{3,4} |.*NCCL (?:INFO|WARN)|.*(?:Warning: |warn\()"
    r"|(?:logging.cc:\d+: +)?(?:PC: )?@ +0x"  # Ray's stack
    r"|INFO: +(?:\S+ - \S+ \S+ \S+ 50\d |Shutting down|.{0,30}shutdown|Finished server)"  # uvicorn
)
# The work came to its normal end.
FINISHED = re.compile(
    r"(?i)train_runtime|(?:training|run|job) (?:is |has )?(?:completed?|finished|done|succeeded)|finished training"
    r"|exits successfully|^(?:all )?(?:done|finished)[.!]*$|`Trainer\.fit` stopped|Avg bus bandwidth"
    r"|Final validation metrics"
)
# A batch script prints these after a failure too.
SCRIPT_ENDED = re.compile(
    r"(?i)\b(?:run|job) (?:is |has )?(?:complete|finished|done|ended)"
    r"|^\W*(?:(?:end|finish|elapsed|total|wall)[ _]?time|elapsed|duration|exit (?:code|status)|(?:ended|finished) at)\b"
    r"|^(?:job id|cluster|user/group|(?:submit|start) time|nodes|cores(?: per node)?|job wall-clock time"  # seff
    r"|(?:cpu|memory) (?:utilized|efficiency)) *: "
)
# Only a program that really finished prints these.
TRAINER_ENDED = re.compile(r"train_runtime|exits successfully|`Trainer\.fit` stopped|Avg bus bandwidth")
TRAINING_ENDED = re.compile(rf"{TRAINER_ENDED.pattern}|Final validation metrics|(?i:training (?:complete|finished))")
# A torchrun attempt came to an end of its own: it finished, or crashed.
ATTEMPT_ENDED = re.compile(r"train_runtime|(?i:training (?:complete|finished))|failed \(exitcode: -(?:7|9|11)\)")
# A server answers requests, or a loop counts on.
AT_WORK = re.compile(
    r'"POST \S+ HTTP/[\d.]+" (?:200|4\d\d)|Decode batch|generation throughput: [1-9]'
    r"|(?i:\b(?:epoch|iter|iteration|step|batch)\b)\D{0,12}\d{1,9}(?:\W{1,6}\d{1,9})?/ *\d"
)
# Loading or starting up has succeeded.
WAIT_IS_OVER = re.compile(r"100%\||startup complete|Init COMPLETE|ready to roll")
