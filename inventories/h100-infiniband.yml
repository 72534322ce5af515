# Four nodes of eight H100 on InfiniBand train all weights of a model with LLaMA-Factory and ZeRO-3.
# A fifth stands by, and takes the place of one that fails.
defaults:
  user: ubuntu
  # Left out, the HCAs are discovered. Name them to keep the job off some, such as those that carry storage.
  # hcas: [mlx5_0, mlx5_3, mlx5_4, mlx5_5, mlx5_6, mlx5_9, mlx5_10, mlx5_11]
nodes:
  h100-[1:4].example:           # file order is rank order
  h100-5.example: {spare: true}
job:
  name: qwen3-32b
  template: llama-factory-zero3
  workdir: /shared/qwen3-32b    # each rank writes a shard of a checkpoint, so a spare needs shared storage
  setup: source /shared/venvs/llama-factory/bin/activate
  params:
    model: /shared/models/Qwen3-32B
    dataset: /shared/data/instructions.jsonl  # rows of instruction, input and output
    chat_template: qwen3
    global_batch_size: 128      # checked against the 32 GPUs before the start
    save_steps: 200
  command: --gradient_checkpointing true --save_total_limit 3  # any other flags of LLaMA-Factory's
  restarts: 3                   # each continues from the newest whole checkpoint
  hang_timeout: 30m
