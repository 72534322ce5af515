summary: LoRA fine-tuning with LLaMA-Factory.
extends: [_trainer, _saves_on_term]

params:
  model:
    flag: --model_name_or_path
  dataset:
    flag: --dataset
    help: Files on every node or Hugging Face ids, which are registered for you; with dataset_dir, its names.
  dataset_format:
    choices: [alpaca, sharegpt, messages]
    default: alpaca
    help: Rows hold instruction, input and output; or conversations; or role and content messages.
  dataset_dir:
    type: path
    flag: --dataset_dir
    help: A folder with a dataset_info.json of your own.
  chat_template:
    required: true
    flag: --template
    help: LLaMA-Factory's name for the model's chat format, such as qwen3 or llama3.
  finetuning_type:
    default: lora
    flag: --finetuning_type
    help: lora, full, or another of LLaMA-Factory's methods.
  learning_rate:
    default: "{{ 1e-5 if finetuning_type == 'full' else 1e-4 }}"
  lora_rank:
    type: int
    min: 1
    default: 8
    flag: --lora_rank
    help: The rank of the adapters.
  cutoff_len:
    type: int
    min: 1
    default: 2048
    flag: --cutoff_len
    help: The longest sample, in tokens.

env:
  FORCE_TORCHRUN: 1  # without it, nodes with one GPU each train alone and exit 0

checks:
  - require: not ([model, output_dir, dataset_dir or ''] + args) | select('search', '\\s') | list
    message: LLaMA-Factory splits its arguments at white space, and the model, a folder or an extra argument has some
    fix: Use a path or value without spaces.

vars:
  formats: >-
    {{ {'alpaca': {}, 'sharegpt': {'formatting': 'sharegpt'},
        'messages': {'formatting': 'sharegpt', 'columns': {'messages': 'messages'},
                     'tags': {'role_tag': 'role', 'content_tag': 'content', 'user_tag': 'user',
                              'assistant_tag': 'assistant', 'system_tag': 'system'} } } }}

files:
  dataset_info.json: |
    {
    {% for each in dataset %}
      "data{{ loop.index }}": {{ dict(formats[dataset_format], **{
        'file_name' if each.startswith('/') else 'hf_hub_url': each}) | tojson }}{{ '' if loop.last else ',' }}
    {% endfor %}
    }

flags:
  --stage: sft
  --do_train: true
  --dataset: >-
    {% for each in dataset %}{{ each | basename if dataset_dir else 'data%d' % loop.index }}{{ '' if loop.last else ',' }}{% endfor %}
  --dataset_dir: "{{ dataset_dir or file() }}"
  --bf16: "{{ true if dtype == 'bfloat16' else none }}"
  --fp16: "{{ true if dtype == 'float16' else none }}"
  --lr_scheduler_type: cosine

command: >-
  llamafactory-cli train {{ flags }}{% if saves_on_term %} $(python3 {{ file('jit_checkpoint.py') }} 2>/dev/null){% endif %}
