summary: Your own script under DeepSpeed, with no SSH between nodes.
extends: _script

params:
  local_rank:
    type: bool
    default: true
    help: Pass --local_rank=N to the script, as DeepSpeed does.
  python:
    default: python3
    help: The Python that runs the script.

files:
  hostfile: |
    {% for each in nodes %}
    {{ each.name }} slots={{ each.nproc }}
    {% endfor %}
  rank.sh: {from: files/deepspeed_rank.sh}

# `deepspeed` exits 0 when its launcher is killed, so each rank that ends well leaves a mark.
command: |
  [ -z "${CUDA_VISIBLE_DEVICES+set}" ] || export ORCH_CUDA_DEVICES=$CUDA_VISIBLE_DEVICES
  deepspeed --no_ssh --hostfile {{ file('hostfile') }} --node_rank "$NODE_RANK" \
    --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" --no_python --no_local_rank {{ options }} \
    bash {{ file('rank.sh') }} {{ local_rank }} {{ program | length }} {{ python }} {{ program }} {{ args }} || exit
  if [ ! -e {{ file('finished') }} ] || compgen -G {{ file() }}/'running.*' >/dev/null; then
    echo "orch: DeepSpeed's launcher was killed before its ranks had finished" >&2
    exit 1
  fi
