# Megatron-SWIFT, with the settings that ms-swift recommends for AMD GPUs and for MoE models.
extends: _training
checkpoints: megatron

params:
  model:
    required: false
    default: Qwen/Qwen3.5-35B-A3B
  resume_from_checkpoint:
    flag: ""
  tuner_type:
    choices: [full, lora]
    default: full
    flag: --tuner_type
    help: Train all weights, or adapters.
  moe:
    type: bool
    default: "{{ ('moe' in model_kind if model_kind else named_like_moe) or given.get('expert_model_parallel_size', 1) > 1 }}"
    help: The model is a mixture of experts. Read from a folder's config.json; guessed from a hub id.
  tensor_model_parallel_size:
    type: int
    min: 1
    default: 1
    flag: --tensor_model_parallel_size
    help: GPUs that split each layer. Raise the pipeline and expert sizes first.
  pipeline_model_parallel_size:
    type: int
    min: 1
    default: 1
    flag: --pipeline_model_parallel_size
    help: Pipeline stages.
  context_parallel_size:
    type: int
    min: 1
    default: 1
    flag: --context_parallel_size
    help: GPUs that split each sequence.
  expert_model_parallel_size:
    type: int
    min: 1
    default: "{{ gcd(8, stage_size // expert_tensor_parallel_size) if moe else 1 }}"
    flag: --expert_model_parallel_size
    help: GPUs that split the experts; 8 where that fits.
  expert_tensor_parallel_size:
    type: int
    min: 1
    default: 1
    flag: --expert_tensor_parallel_size
    help: GPUs that split each expert.
  micro_batch_size:
    type: int
    min: 1
    default: 1
    flag: --micro_batch_size
    help: Samples that one replica takes at a time.
  global_batch_size:
    type: int
    min: 1
    default: "{{ one_pass }}"
    flag: --global_batch_size
    help: Samples in one optimizer step over all nodes.
  lr:
    type: number
    default: "{{ 1e-5 if tuner_type == 'full' else 5e-5 }}"
    flag: --lr
    help: The peak learning rate.
  train_iters:
    type: int
    min: 1
    flag: --train_iters
    help: Steps to train, in place of epochs.
  num_train_epochs:
    type: int
    min: 1
    default: "{{ none if train_iters else 1 }}"
    flag: --num_train_epochs
    help: Passes over the data.
  max_length:
    type: int
    min: 1
    flag: --max_length
    help: The longest sample, in tokens.
  ddp_timeout:
    type: int
    min: 60
    default: 21600
    flag: --ddp_timeout
    help: Seconds that a rank waits for the others, also while rank 0 downloads and prepares data.
  use_hf:
    type: bool
    flag: --use_hf
    help: Take hub ids from Hugging Face, not ModelScope.

probes:
  # ms-swift's own rule, in swift/utils/hf_config.py.
  model_kind: |
    [ -f {{ model }}/config.json ] || exit
    experts='"(num_experts|num_experts_per_tok|moe_intermediate_size)": *[[1-9]|"model_type": *"[^"]*moe'
    grep -Eq "$experts" {{ model }}/config.json && echo moe || echo dense
  # Nodes that share a folder see the same inode, changed at the same time.
  cache_identity: |
    folder=${MODELSCOPE_CACHE:-~/.cache/modelscope}
    folder=${folder/#\~/$HOME}
    until [ -e "$folder" ]; do folder=$(dirname -- "$folder"); done
    TZ=UTC stat -L -c '%i %z' -- "$folder"

vars:
  named_like_moe: >-
    {{ model is search('(?i)-a[0-9.]+b|moe|mixtral|gpt-oss|kimi-k|minimax-|llama-4-'
       '|(^|/)glm-(?!4.6v-flash)(4[.][5-9]|5)|deepseek-[vr][0-9](?!.*(qwen|llama))') }}
  replica_size: "{{ tensor_model_parallel_size * pipeline_model_parallel_size * context_parallel_size }}"
  replicas: "{{ [world_size // replica_size, 1] | max }}"
  stage_size: "{{ world_size // pipeline_model_parallel_size }}"
  one_pass: "{{ micro_batch_size * replicas }}"

env:
  HSA_NO_SCRATCH_RECLAIM: 1
  NVTE_USE_GROUPED_GEMM_TRITON: 1
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True

checks:
  - require: world_size % replica_size == 0
    message: >-
      tensor {{ tensor_model_parallel_size }} x pipeline {{ pipeline_model_parallel_size }} x context
      {{ context_parallel_size }} parallel sizes make {{ replica_size }}, which does not divide the world size of
      {{ world_size }}
    fix: Choose sizes whose product divides {{ world_size }}.
  - require: stage_size % (expert_model_parallel_size * expert_tensor_parallel_size) == 0
    message: >-
      expert {{ expert_model_parallel_size }} x expert tensor {{ expert_tensor_parallel_size }} x pipeline
      {{ pipeline_model_parallel_size }} parallel sizes do not divide the world size of {{ world_size }}
    fix: Choose sizes whose product divides {{ world_size }}.
  - require: global_batch_size % one_pass == 0
    message: >-
      global_batch_size {{ global_batch_size }} is not a multiple of {{ one_pass }}
      ({{ replicas }} data-parallel replicas x micro_batch_size {{ micro_batch_size }})
    fix: Use {{ (global_batch_size // one_pass + 1) * one_pass }}, or another multiple of {{ one_pass }}.
  - require: extra.get('--add_version', ['false']) | join | lower == 'false'
    message: with --add_version, each attempt would start from step 0 in a new folder
    fix: Leave it out. For a new run, change `params.output_dir` or set `params.resume=fresh`.
  - expect: extra.get('--no_save_optim', ['false']) | join | lower == 'false'
    message: with --no_save_optim, the checkpoints cannot be resumed
    fix: Leave it out, unless disk space matters more.
  - expect: moe or model_kind or 'moe' in given
    message: "{{ model }} is taken for a dense model, by its name alone"
    fix: Set `params.moe` to true or false.
  - expect: cache_identity | unique | list | length < 2
    message: the nodes do not share ms-swift's cache, so their prepared data may differ and training may hang
    fix: Set MODELSCOPE_CACHE under `env` to a folder that all nodes share, and in a container to one on a volume.
  - expect: gpu_vendor
    message: the job can open no GPU, and Megatron does not run without
    fix: Run `orch doctor`.

flags:
  --add_version: false
  --save_safetensors: true
  --finetune: true
  --sequence_parallel: true
  --attention_backend: flash
  --padding_free: "{{ context_parallel_size > 1 }}"
  --dataloader_num_workers: 8
  --dataset_num_proc: 8
  # Fused accumulation hangs AMD GPUs now and then, on MoE models.
  --gradient_accumulation_fusion: "{{ false if moe and gpu_vendor != 'nvidia' else none }}"
  --moe_permute_fusion: "{{ true if moe else none }}"
  --moe_expert_capacity_factor: "{{ 2 if moe else none }}"

# Without `--finetune false`, Megatron loads the weights and counts from step 0.
resume_flags:
  --finetune: false
  --mcore_model: "{{ checkpoint if tuner_type == 'full' else none }}"
  --mcore_adapter: "{{ checkpoint if tuner_type == 'lora' else none }}"
