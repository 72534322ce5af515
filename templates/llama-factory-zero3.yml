summary: LLaMA-Factory with the model split over all GPUs by ZeRO-3.
extends: llama-factory-lora

params:
  finetuning_type:
    default: full
  offload:
    type: bool
    default: false
    help: Keep weights and optimizer state in host memory.

files:
  zero3.json: |
    {
      "train_batch_size": "auto",
      "train_micro_batch_size_per_gpu": "auto",
      "gradient_accumulation_steps": "auto",
      "gradient_clipping": "auto",
      "bf16": {"enabled": "auto"},
      "fp16": {"enabled": "auto"},
      "zero_allow_untested_optimizer": true,
      "zero_optimization": {
        "stage": 3,
    {% if offload %}
        "offload_optimizer": {"device": "cpu", "pin_memory": true},
        "offload_param": {"device": "cpu", "pin_memory": true},
    {% endif %}
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
        "stage3_gather_16bit_weights_on_model_save": true
      }
    }

vars:
  saves_on_term: "{{ false }}"  # see _saves_on_term

flags:
  --use_cpu: false  # DeepSpeed finds CPUs itself; with this flag on, it takes each rank to be alone
  --deepspeed: "{{ file('zero3.json') }}"
