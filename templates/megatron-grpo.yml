summary: Megatron-SWIFT GRPO, with vLLM on the same GPUs.
extends: _megatron

params:
  dataset:
    required: false
    default: [open-r1/DAPO-Math-17k-Processed]
  tuner_type:
    default: lora
  save_steps:
    default: 20
  max_length:
    default: 1000
    help: The longest prompt, in tokens.
  global_batch_size:
    default: "{{ one_pass * num_generations }}"
    help: Completions in one optimizer step over all nodes.
  max_completion_length:
    type: int
    min: 1
    default: 8192
    flag: --max_completion_length
    help: The longest completion, in tokens.
  num_generations:
    type: int
    min: 2
    default: 8
    flag: --num_generations
    help: Completions for each prompt.
  steps_per_generation:
    type: int
    min: 1
    default: "{{ none if generation_batch_size else 2 }}"
    flag: --steps_per_generation
    help: Optimizer steps for each round of sampling.
  generation_batch_size:
    type: int
    min: 1
    flag: --generation_batch_size
    help: Completions in a round, in place of steps_per_generation.
  reward_funcs:
    list: true
    default: [accuracy]
    flag: --reward_funcs
    help: ms-swift's reward functions, by name.
  system:
    default: Work the problem out step by step, and end with the answer inside \boxed{}.
    flag: --system
    help: The system prompt.
  vllm_tensor_parallel_size:
    type: int
    min: 1
    default: "{{ gcd(2, node.nproc) }}"
    flag: --vllm_tensor_parallel_size
    help: GPUs for each vLLM engine.
  vllm_gpu_memory_utilization:
    type: number
    default: 0.5
    flag: --vllm_gpu_memory_utilization
    help: The share of GPU memory that vLLM takes.

checks:
  - require: world_size % vllm_tensor_parallel_size == 0
    message: vllm_tensor_parallel_size {{ vllm_tensor_parallel_size }} does not divide the world size of {{ world_size }}
    fix: Choose a size that divides {{ world_size }}.
  - require: not (generation_batch_size and steps_per_generation)
    message: generation_batch_size and steps_per_generation are both set
    fix: Set only one of the two.
  - require: (generation_batch_size or 0) % global_batch_size == 0
    message: generation_batch_size {{ generation_batch_size }} is not a multiple of global_batch_size {{ global_batch_size }}
    fix: Use a multiple of {{ global_batch_size }}.
  - require: (generation_batch_size or global_batch_size * steps_per_generation) % (num_generations * one_pass) == 0
    message: >-
      a round of {{ generation_batch_size or global_batch_size * steps_per_generation }} completions, in groups of
      {{ num_generations }}, cannot be shared among {{ replicas }} data-parallel replicas x micro_batch_size
      {{ micro_batch_size }}
    fix: Make global_batch_size a multiple of {{ num_generations * one_pass }}.

flags:
  --rlhf_type: grpo
  --loss_type: grpo
  --use_vllm: true
  --vllm_mode: colocate
  --vllm_max_model_len: "{{ max_length + max_completion_length }}"
  --sleep_level: 1
  --offload_model: true
  --offload_optimizer: true
  --offload_bridge: false
  --enable_thinking: false
  --merge_lora: true
  --target_modules: all-linear
  --bf16: true
  --beta: 0
  --epsilon: 0.2
  --epsilon_high: 0.28
  --overlong_filter: true
  --temperature: 1.0
  --recompute_granularity: none
  --log_completions: true

command: megatron rlhf {{ flags }}
