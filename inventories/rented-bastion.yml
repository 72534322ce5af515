# Rented hosts that only a bastion can reach, with separate disks, fine-tune with ms-swift.
#
#   export HF_TOKEN=...
#   orch up inventories/rented-bastion.yml --accept-new
defaults:
  user: root
  key: ~/.ssh/rented
  jump: me@bastion.example:2222  # as ssh's ProxyJump; a Host entry in ~/.ssh/config works too
nodes:
  a: {host: a.rented.example}
  b: {host: b.rented.example, port: 40022}
job:
  template: swift-sft
  workdir: ~/tune
  sync: [data]                   # data/ beside this file becomes ~/tune/data on each node
  setup: source ~/venv/bin/activate
  secrets: [HF_TOKEN]            # taken from your shell, and never stored
  params:
    model: Qwen/Qwen3-8B
    use_hf: true
    dataset: data/train.jsonl
    save_steps: 100
  # Only rank 0 writes checkpoints; orch copies the newest to the other node when it resumes.
  # With this flag each node keeps its own, so the work outlives any one of them.
  command: --save_on_each_node true
  restarts: 2
