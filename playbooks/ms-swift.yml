# ms-swift, in the venv of pytorch
- import_playbook: pytorch.yml

- name: ms-swift
  hosts: all
  become: false
  gather_facts: false
  tags: ms-swift
  environment: "{{ download_env | default({}) | combine({'PIP_CONSTRAINT': the_folder ~ '/constraints.txt'}) }}"
  tasks:
    - name: Install ms-swift
      pip:
        name: ms-swift
        version: "{{ swift_version | default('4.6.0') }}"
        virtualenv: "{{ the_folder }}"
      when: first_on_disk

    - name: Import it
      command: {argv: ["{{ the_folder }}/bin/python", -c, import swift]}
      changed_when: false
