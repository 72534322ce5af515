# Let a user open GPUs, pin memory and keep jobs after logout
- name: GPU access
  hosts: all
  become: false
  vars:
    the_user: "{{ gpu_user | default(ansible_user_id) }}"
  tasks:
    # The user module would create an account for a misspelt name.
    - name: Check that {{ the_user }} exists
      command: {argv: [id, --, "{{ the_user }}"]}
      changed_when: false
      check_mode: false
      tags: always

    - name: Look for the video and render groups
      command: getent group {{ item }}
      loop: [video, render]
      register: found
      changed_when: false
      failed_when: false
      check_mode: false
      tags: groups

    - name: Make those that are missing
      command: groupadd --system {{ item }}
      loop: "{{ found.results | selectattr('rc') | map(attribute='item') | list }}"
      become: true
      tags: groups

    - name: Add the user to them
      user: {name: "{{ the_user }}", groups: [video, render], append: true}
      when: not (ansible_check_mode and found.results | selectattr('rc') | list | length > 0)
      become: true
      register: membership
      tags: groups

    - name: Lift the limit on locked memory
      copy:
        dest: /etc/security/limits.d/90-orch-memlock-{{ the_user }}.conf
        content: |
          {{ the_user }} soft memlock unlimited
          {{ the_user }} hard memlock unlimited
        mode: "0644"
      become: true
      register: limits
      tags: limits

    - name: Look for systemd
      stat: {path: /run/systemd/system}
      register: systemd
      tags: linger

    # Otherwise logind may end a job, or delete its shared memory, when the last session closes.
    - name: Let the user linger
      command:
        argv: [loginctl, enable-linger, "{{ the_user }}"]
        creates: /var/lib/systemd/linger/{{ the_user }}
      when: systemd.stat.exists
      become: true
      tags: linger

    - name: Say when it applies
      debug: {msg: "Groups and limits apply from the next login. Close any shared connection: ssh -O exit HOST"}
      when: membership | default({}) is changed or limits | default({}) is changed
      tags: always
