summary: GRPO with TRL 1.21, beside a trl-rollout role.
extends: [_grpo, _saves_on_term]

params:
  model:
    flag: --model_name_or_path
  dataset:
    list: false
    flag: --dataset_name
    help: A hub id, or a folder on every node, with a column named prompt.
  dtype:
    flag: --dtype
  reward_funcs:
    help: TRL's reward functions by name, or your own as MODULE.FUNCTION.

vars:
  server: "{{ needed_services | first }}"

checks:
  - require: dataset is not search('\\.(jsonl?|csv|parquet)$')
    message: TRL reads a folder, and {{ dataset }} is a file
    fix: Put it in a folder of its own, under a name such as train.jsonl, and give that folder.
  - require: needed_services | length <= 1
    message: TRL uses one server, and the roles in `needs` have {{ needed_services | length }} nodes
    fix: Give the server's role one node.

flags:
  --bf16: "{{ dtype == 'bfloat16' }}"
  --fp16: "{{ dtype == 'float16' }}"
  --vllm_server_host: "{{ '[' ~ server.address ~ ']' if ':' in server.address else server.address }}"  # it goes into a URL
  --vllm_server_port: "{{ server.service_port }}"

command: >-
  torchrun -m trl.scripts.grpo {{ flags }}{% if saves_on_term %} $(python3 {{ file('jit_checkpoint.py') }} 2>/dev/null){% endif %}
