# Makes `folder`, and sets `first_on_disk` on one node of all that share it, so that only that one writes there.
- name: Find out which nodes share a disk
  hosts: all
  become: false
  tags: always
  tasks:
    - name: Make {{ folder }}
      file: {path: "{{ folder }}", state: directory}
      register: made

    - name: Draw a token
      command: cat /proc/sys/kernel/random/uuid
      register: token
      run_once: true
      changed_when: false
      check_mode: false

    # Of all who try on one file system, NFS included, mkdir succeeds for exactly one.
    - name: Claim the folder
      shell: mkdir "$CLAIM" || { test -d "$CLAIM" && echo taken; }
      environment: {CLAIM: "{{ made.path }}/.orch-{{ token.stdout }}"}
      register: claim
      changed_when: false

    - name: Note who writes
      set_fact:
        first_on_disk: "{{ claim.stdout != 'taken' }}"
        the_folder: "{{ made.path }}"

    - name: Give up the claim
      command: {argv: [rmdir, "{{ made.path }}/.orch-{{ token.stdout }}"]}
      when: first_on_disk
      changed_when: false
