# Every argument in which Ansible expands `~` and variables, and the shell's, in which it does not.
- hosts: gpu01
  gather_facts: false
  environment: {STOCK: "{{ stock }}", HERE: /run/p, PIP_NO_INDEX: 1}
  tasks:
    - command: {argv: [ln, -s, $STOCK, ~/stock]}
    - file: {path: $HERE, state: directory}
    - copy: {dest: ~/needs.txt, content: "beta\n", validate: "test -d ~/stock -a -f %s"}
    - copy: {src: ~/needs.txt, dest: $HERE/copied, remote_src: true}
    - lineinfile: {path: "${HERE}/copied", line: more}
    - file: {src: $STOCK/web, dest: $HERE/link, state: link}
    - {stat: {path: $HERE/copied}, register: found}
    - assert: {that: found.stat.exists}
    - command: {cmd: "false", chdir: ~/stock, creates: $HERE/copied}
    - get_url: {url: "http://127.0.0.1:8000/hello.txt", dest: $HERE/got}
    - git: {repo: "{{ item }}/repo", dest: $HERE/clone}
      loop: [$STOCK, ~/stock]
    - pip:
        requirements: ~/needs.txt
        extra_args: --find-links ~/stock/wheels
        virtualenv: ~/made
        virtualenv_command: ~/stock/quick-venv
    - pip: {name: $STOCK/wheels/gamma-1.0-py3-none-any.whl, executable: ~/made/bin/pip, chdir: "~"}
    - {shell: {cmd: "true", executable: ~/../../../../../../bin/sh}, ignore_errors: true}
