summary: Your own script under Accelerate.
extends: _script

params:
  mixed_precision:
    choices: ["no", bf16, fp16, fp8]
    help: Accelerate's mixed precision.
  config_file:
    type: path
    help: An Accelerate config, for FSDP or DeepSpeed. Without one, a saved default is ignored.

checks:
  - require: nodes | map(attribute='nproc') | unique | list | length == 1
    message: Accelerate starts the same number of processes on every node, but these nodes differ
    fix: Set `nproc_per_node`, or use the torchrun template.

vars:
  # With --cpu in place of --multi_gpu, each node trains alone and exits 0, even where there are no GPUs.
  chosen: "{{ config_file or options | select('search', '^--use[-_](deepspeed|fsdp|megatron)') | list }}"
  mode: "{{ ['--multi_gpu'] if world_size > 1 and not chosen else [] }}"

files:
  accelerate.yaml: |
    compute_environment: LOCAL_MACHINE
    distributed_type: "NO"

# Any DeepSpeed launcher but `standard` wants to log in to the other nodes itself.
command: >-
  accelerate launch --config_file {{ config_file or file('accelerate.yaml') }} {{ mode }}
  --num_machines "$NNODES" --num_processes {{ world_size }} --machine_rank "$NODE_RANK"
  --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" --rdzv_backend static
  --deepspeed_multinode_launcher standard {{ ['--mixed_precision', mixed_precision] if mixed_precision else [] }}
  {{ options }} {{ program }} {{ args }}
