# Two nodes on this machine, with no SSH and no GPU: what `make demo` runs.
nodes: [node1, node2]
defaults:
  connection: local
job:
  name: demo
  setup: "[ ! -e ../.venv ] || source ../.venv/bin/activate"
  command: torchrun demo/train.py
  nproc_per_node: 1
  env: {OMP_NUM_THREADS: 1}
