# ms-swift, DeepSpeed and Megatron-Core, in the venv of pytorch
- import_playbook: pytorch.yml

- name: ms-swift
  hosts: all
  become: false
  gather_facts: false
  tags: ms-swift
  environment: "{{ download_env | default({}) | combine({'PIP_CONSTRAINT': the_folder ~ '/constraints.txt'}) }}"
  vars:
    release: "{{ swift_version | default('4.6.0') | string | regex_replace('^(?=[0-9])', '==') }}"
  tasks:
    - name: Install ms-swift, and what it needs to load Qwen3.5
      pip: {name: ["ms-swift{{ release }}", qwen_vl_utils>=0.0.14], virtualenv: "{{ the_folder }}"}
      when: first_on_disk

    - name: Install DeepSpeed
      pip: {name: deepspeed, virtualenv: "{{ the_folder }}"}
      when: first_on_disk
      tags: deepspeed

    - name: Install Megatron-Core and its bridge
      pip: {name: "ms-swift[megatron]{{ release }}", virtualenv: "{{ the_folder }}"}
      when: first_on_disk
      tags: megatron

    - name: Look for Transformer Engine
      shell: ls -d {{ the_folder | quote }}/lib/python*/site-packages/transformer_engine
      register: engine
      changed_when: false
      failed_when: false
      check_mode: false
      tags: megatron

    - name: Say what Megatron still lacks
      debug:
        msg: >-
          swift-sft is ready. The Megatron templates also need Transformer Engine and flash-attn, built for these GPUs,
          and megatron-grpo needs vLLM. Install them into {{ the_folder }}, or use an image that has them.
      when: engine.rc != 0
      tags: megatron

    - name: Import it
      command: {argv: ["{{ the_folder }}/bin/python", -c, import swift]}
      changed_when: false
