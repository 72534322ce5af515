# Every module, used as a careful author would: a second run has nothing to do.
- hosts: gpu01
  vars: {peers: [{name: a}]}
  tasks:
    - file: {path: /run/s/folder, state: directory, mode: "0750"}
    - copy: {dest: /run/s/text, content: "a=1\n"}
    - template: {src: hosts.conf.j2, dest: /run/s/hosts.conf}
    - lineinfile: {path: /run/s/lines, line: b=2, regexp: ^b=, create: true}
    - file: {path: /run/s/link, src: text, state: link, force: true}
    - command: touch /run/s/command creates=/run/s/command
    - shell: {cmd: echo > /run/s/shell, creates: /run/s/shell}
    - apt: {name: orch-steady, update_cache: true}
    - pip: {name: gamma, virtualenv: /run/s/venv, virtualenv_command: "{{ stock }}/quick-venv"}
      environment: {PIP_NO_INDEX: 1, PIP_FIND_LINKS: "{{ stock }}/wheels"}
    - git: {repo: "{{ stock }}/repo", dest: /run/s/repo}
    - get_url: {url: "http://127.0.0.1:8000/hello.txt", dest: /run/hello, checksum: "sha1:{{ 'hello' | hash }}"}
    - user: {name: steady, groups: video, append: true}
    - sysctl: {name: net.ipv4.tcp_fin_timeout, value: 33, sysctl_file: /etc/sysctl.d/90-steady.conf}
