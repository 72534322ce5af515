summary: Megatron-SWIFT fine-tuning; Qwen3.5-35B-A3B by default.
extends: _megatron

params:
  dataset:
    required: false
    default: [AI-ModelScope/LongAlpaca-12k]
  max_length:
    default: 16384

env:
  USE_MCORE_GDN: 1
  SKIP_MULTIMODAL_MTP_VALIDATION: 1
  MAX_PIXELS: 1003520
  VIDEO_MAX_PIXELS: 50176
  FPS_MAX_FRAMES: 12

vars:
  # Megatron-SWIFT refuses to group by length what it does not pad.
  padded: >-
    {{ context_parallel_size == 1 and extra.get('--packing', ['false']) | join | lower == 'false'
       and extra.get('--padding_free', ['false']) | join | lower == 'false' }}

flags:
  --load_from_cache_file: true
  --add_non_thinking_prefix: true
  --split_dataset_ratio: 0.01
  --group_by_length: "{{ padded }}"
  --freeze_llm: false
  --freeze_vit: false
  --freeze_aligner: false
  --recompute_granularity: selective
  --recompute_modules: "{{ ['core_attn', 'mlp'] + (['moe'] if moe else []) }}"
  --cross_entropy_loss_fusion: true
  --optimizer_cpu_offload: false
  --lr_warmup_fraction: 0.05
  --min_lr: "{{ '%g' % (lr / 10) }}"
  --weight_decay: 0.1
  --adam_beta2: 0.95
  --save_total_limit: 10
  --moe_grouped_gemm: "{{ true if moe else none }}"
  --moe_shared_expert_overlap: "{{ true if moe else none }}"
  --moe_aux_loss_coeff: "{{ '1e-6' if moe else none }}"

command: megatron sft {{ flags }}
