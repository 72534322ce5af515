summary: Your own script under torchrun.
extends: _script

command: >-
  torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK" --nproc-per-node "$NPROC_PER_NODE"
  --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" {{ options }} {{ program }} {{ args }}
