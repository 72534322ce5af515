- hosts: all
  become: true
  tasks:
    - {name: Facts are root's, debug: {msg: "{{ ansible_user_id }} {{ ansible_env.SUDO_USER }}"}}
    - {name: As root, shell: id -un; echo $KEPT; cat, environment: {KEPT: kept}}
    - {name: A file of root's, copy: {dest: /etc/orch-test, content: text, mode: "0600"}}
    - {name: As the login, command: id -un, become: false}
    - {name: Which may not write there, lineinfile: {path: /etc/orch-test, line: more}, become: false, ignore_errors: true}
    - {name: As another, command: id -un, become_user: nobody}
    - {name: A variable beats the keyword, command: id -un, vars: {ansible_become: false}}
