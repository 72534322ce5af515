"""What a node has for benchmarking, as the job would see it: after `setup`, and in the container."""

from __future__ import annotations

from dataclasses import dataclass

from orchestrator.bench.engine import START_SECONDS, Site, last_words
from orchestrator.bench.options import Options
from orchestrator.errors import NodeError
from orchestrator.remote.commands import Running

_LOOK = r"""
name=$1 given=${2/#\~\//$HOME/}
tell() { printf '\norch-tool:%s=%s\n' "$1" "$2"; }
usable() { [ -f "$1" ] && [ -x "$1" ]; }
# Only a compiled program can be seen to lack MPI: a script may start anything.
lacks_mpi() { [ "$(head -c 4 "$1" | tail -c 3)" = ELF ] && { grep -q MPI_Init "$1"; [ $? = 1 ]; }; }

if [ -n "$given" ]; then
    places=("$given/$name" "$given/build/$name" "$given" "$(command -v -- "$given")")
else
    places=("$(command -v "$name")" "$(command -v "${name}_mpi")")
    for root in . ~ /opt /usr/local /workspace "${ROCM_PATH:-/opt/rocm}"; do
        places+=("$root"/{rccl,nccl}{-,_}tests/{build/,bin/,}"$name" "$root/bin/$name")
    done
fi
for path in "${places[@]}"; do
    usable "$path" || continue
    if [ -z "$binary" ] || { lacks_mpi "$binary" && ! lacks_mpi "$path"; }; then binary=$path; fi
done
if [ -n "$binary" ]; then
    [[ $binary = /* ]] || binary=$PWD/$binary
    tell binary "$binary"
    lacks_mpi "$binary" && tell without_mpi yes
    while read -r library _ path _; do
        case $library in
            librccl.*) tell backend rccl ;;
            libnccl.*) tell backend nccl ;;
            libmpi.*) linked=${path%/*} ;;
        esac
        [ "$path" = not ] && tell missing "$library"
    done < <(ldd "$binary" 2>/dev/null)
fi

# The mpirun beside the library that the binary loads is the one that fits it.
for path in ${linked:+"$linked/../bin/mpirun"} "$(command -v mpirun)" ${MPI_HOME:+"$MPI_HOME/bin/mpirun"} \
    /opt/{ompi,openmpi,amazon/openmpi,hpcx/ompi}/bin/mpirun /usr/{lib64/openmpi,local/mpi,mpi/gcc/*}/bin/mpirun; do
    if [ -n "$binary" ] && usable "$path"; then
        tell mpirun "$(cd "${path%/*}" && pwd -P)/mpirun"
        tell mpi_version "$("$path" --version 2>&1 | grep -m 1 .)"
        break
    fi
done

torchrun=$(command -v torchrun)
for python in ${torchrun:+"${torchrun%/*}"/python{3,}} python python3; do
    if "$python" -c 'import importlib.util as u; assert u.find_spec("torch").origin' 2>/dev/null; then
        tell python "$(command -v "$python")"
        break
    fi
done
tell looked yes
"""


@dataclass(frozen=True)
class Tools:
    binary: str = ""
    without_mpi: str = ""
    backend: str = ""
    missing: str = ""  # a library that the binary needs
    mpirun: str = ""
    mpi_version: str = ""
    python: str = ""  # one that has PyTorch
    looked: str = ""


def look(site: Site, name: str, options: Options) -> Tools:
    command = ["bash", "-c", 'eval "$(cat)"', "bash", f"{options.collective}_perf", options.binary or ""]
    done = Running(
        site.fleet[name], command, site.environment(name), timeout=START_SECONDS, stdin=_LOOK.encode()
    ).wait()
    told = (line.removeprefix("orch-tool:") for line in done.stdout.splitlines() if line.startswith("orch-tool:"))
    tools = Tools(**dict(entry.split("=", 1) for entry in told))
    if not tools.looked:
        late = f"`setup` did not end within {START_SECONDS:g} s" if done.code is None else ""
        why = late or last_words(done.stderr.splitlines()) or f"`setup` ended with exit code {done.code}"
        raise NodeError(name, why, "Check `workdir`, `setup` and `container`. `--engine tcp` needs none of them.")
    return tools
