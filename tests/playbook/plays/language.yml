# Keywords, variables and templates, on three hosts.
- name: Variables
  hosts: all
  vars:
    number: 5
    mixed: [1, a, null, true]
    table: {b: 1, a: é}
    nothing: null
    lazy: "{{ not_defined }}"
    partly: {good: 1, bad: "{{ not_defined }}", again: "{{ partly.good + 1 }}"}
    line: "x\n"
    layered: play
    from_group: play
    octal: 0644
  environment: {LAYER: play, KEPT: "{{ number }}"}
  tasks:
    - name: Types and whitespace
      debug:
        msg:
          - ["{{ number }}", "{{ number }} ", "{{ '5' }}", "{{ '[1]' }}", "{{ nothing }}", "{{ number }}\n", "{{ octal }}"]
          - ["x{{ mixed }}{{ table }}{{ nothing }}{{ true }}", "{{ line }}\n", "{{ 'a' }}\n\n", "{# gone #}"]
          - ["{% if number %}{{ mixed }}{% endif %}", "{% if not number %}a{% endif %}", "{{ 'a' ~ nothing }}"]
          - ["{{ 'a\\nb' }}", "{% set x = 'a\\nb' %}{{ x }}", "{% raw %}{{ kept }}{% endraw %}", "a{{ 'b' if false }}"]
          - ["{{ lazy | default('d') }}", "{{ partly.good }}", "{{ partly.again }}", "{{ no.such | lower | d(1) }}"]
          - ["{{ (1, 2) }}", "{{ range(3) | list }}", "{{ table.keys() }}", "x{{ table.items() | list }}"]
          - "{% set found = [] %}{% for x in mixed %}{% set _ = found.append(x) %}{% endfor %}{{ found }}"
          - {kept: 1, dropped: "{{ omit }}", listed: [1, "{{ no_such | default(omit) }}"]}
    - name: Filters and tests
      run_once: true
      debug:
        msg:
          - "{{ ['yes', 'y', 'On', '1', 1, 'true', 2, 'no', none, 1.0] | map('bool') }}"
          - "{{ [mixed | select | length, ['a', 'A', 'b'] | unique, [1, none, [2, [3]]] | flatten] }}"
          - "{{ [[1, [2, [3]]] | flatten(levels=1), [1, 2] | zip('ab'), 'a b' | split, 'a,b' | split(',')] }}"
          - "{{ [[1, 2, 3] | difference([2]) | sort, [1, 2] | union([3]) | sort, [1, 2] | intersect([2])] }}"
          - "{{ ['a1' | regex_replace('(\\d)', '<\\1>'), 'ab' | regex_search('x'), 'a1b2' | regex_findall('\\d')] }}"
          - "{{ ['ab' | regex_search('(a)(?P<n>b)', '\\1', '\\g<n>'), 'a.b-c' | regex_escape, 'AB' | regex_search('a', ignorecase=true)] }}"
          - "{{ [table | to_json, table | to_nice_json, '{\"a\": [1]}' | from_json, table | dict2items | items2dict] }}"
          - "{{ [table | combine({'b': 2}), {'a': {'x': 1}} | combine({'a': {'y': 2}}, recursive=true)] }}"
          - "{{ [\"it's\" | quote, nothing | quote, '/a/b.c' | basename, '/a/b.c' | dirname, 'é' | b64encode | b64decode] }}"
          - "{{ [0 | ternary('a', 'b'), nothing | ternary('a', 'b', 'c'), 1 | ternary('a', no_such), 'a' | hash('sha256')] }}"
          - "{{ ['1.10' is version('1.9', '>'), '7.2' is version('7.2.0', 'lt'), 'ab' is match('b'), 'ab' is search('b')] }}"
          - "{{ [mixed is contains(1), lazy is defined, lazy is undefined, '' | default('e', true), number | mandatory] }}"
          - "{{ [{'n': 1}, {'m': 2}] | selectattr('n', 'defined') | map(attribute='n') | sum }}"
    - name: Facts
      debug:
        msg:
          - "{{ [ansible_distribution, ansible_distribution_version, ansible_distribution_major_version] }}"
          - "{{ [ansible_distribution_release, ansible_os_family, ansible_pkg_mgr, ansible_facts['kernel']] }}"
          - "{{ [ansible_architecture, ansible_machine, ansible_system, ansible_hostname, ansible_nodename] }}"
          - "{{ [ansible_memtotal_mb, ansible_processor_vcpus, ansible_processor_nproc, ansible_python_version] }}"
          - "{{ [ansible_user_id, ansible_user_uid, ansible_user_gid, ansible_user_shell, ansible_env.LAYER] }}"
          - "{{ [ansible_user_dir == ansible_env.HOME, ansible_cmdline | length > 0] }}"
          - "{{ [inventory_hostname, group_names, groups, ansible_play_hosts, ansible_host, ansible_play_name] }}"
          - "{{ [hostvars.gpu02.from_host, hostvars[groups.workers[-1]].ansible_hostname, playbook_dir] }}"
          - "{{ [from_group, from_inventory, from_host | default(none), ansible_check_mode, ansible_diff_mode] }}"
    - name: Task variables beat the play's, and -e beats all
      debug: {msg: "{{ layered }} {{ extra }} {{ typed + 1 }}"}
      vars: {layered: task, extra: task}
    - name: Set facts in a loop
      set_fact: {layered: fact, extra: fact, word: "yes", total: "{{ total | default([]) + [item] }}"}
      loop: [1, 2]
    - name: Set facts on one line
      set_fact: spaced="a b" same={{ number }} escaped='a\nb'
    - name: Facts beat task variables
      debug: {msg: "{{ [layered, extra, word, total, spaced, same, escaped] }}"}
      vars: {layered: task}

- name: Commands and conditions
  hosts: gpu01
  gather_facts: false
  environment: {LAYER: play, KEPT: 5}
  tasks:
    - name: The environment is merged
      shell: echo $LAYER $KEPT $FLAG
      environment: {LAYER: task, FLAG: true}
    - name: A command has no shell, but its variables are replaced
      command: printf '%s\n' $KEPT "a  b" | ${NO_SUCH} chdir=/run
    - name: Input, and an argument vector
      command: {argv: [sed, "s/a/$KEPT/"], stdin: a b}
    - name: A script keeps its lines
      shell: |
        if true; then
          echo   one \
            two >&2
        fi
        echo "[${BASH_VERSION:+bash}]  "; pwd; echo
      args: {executable: /bin/bash, chdir: /run}
    - name: Creates and removes
      shell: {cmd: touch made, chdir: /run, creates: "{{ item.creates | default(omit) }}", removes: "{{ item.removes | default(omit) }}"}
      loop: [{removes: made}, {creates: ma*}, {creates: ma*}, {removes: made}]
    - name: A node's output is not a template
      command: printf '{\173 6 * 7 }\175'
      register: hostile
    - name: Nor after it was stored
      set_fact: {stored: "{{ hostile.stdout }}"}
    - name: Nor in a loop
      debug: {msg: "{{ item }} {{ wrapped }}"}
      loop: ["{{ stored }}"]
      vars: {wrapped: "<{{ hostile.stdout_lines[0] }}>"}
    - name: Judged by conditions
      shell: exit {{ item }}
      loop: [0, 1, 2, 3]
      when: [item != 3, item < 9]
      register: judged
      changed_when: judged.rc == 1
      failed_when: [judged.rc > 0, judged.rc != 1]
      ignore_errors: true
    - name: A missing program
      command: no-such-program
      register: missing
      ignore_errors: "{{ 1 == 1 }}"
    - name: A failure that changed something
      command: "false"
      ignore_errors: true
    - name: An empty loop
      command: "false"
      loop: []
      register: empty
    - name: A loop that its condition guards
      command: "false"
      loop: "{{ no_such }}"
      when: no_such is defined
      register: guarded
    - name: Results
      debug:
        msg:
          - "{{ [judged is failed, judged is changed, judged.results | map(attribute='item'), judged.msg] }}"
          - "{{ [missing is succeeded, missing.rc, empty is skipped, empty.results, guarded is skipped, guarded is failed] }}"
    - {name: A condition must be a boolean, debug: {msg: no}, when: stored, ignore_errors: true}
    - {name: An undefined variable fails, debug: {msg: "{{ no_such }}"}, failed_when: false, ignore_errors: true}
    - {name: A loop needs a list, debug: {msg: no}, loop: "{{ stored }}", ignore_errors: true}
    - {name: A condition in braces, debug: {msg: shown}, when: "{{ total | length == 2 }}"}
    - {name: A backslash in a condition, debug: {msg: shown}, when: '"a\nb" | length == 3'}
    - {name: A true assertion, assert: {that: [total is defined, true]}}
    - {name: A false one, assert: {that: total == 1, fail_msg: wrong}, ignore_errors: true}
    - {name: Checked only, command: touch /run/never, check_mode: true}

- name: Failures take hosts out
  hosts: workers:gpu01
  gather_facts: false
  tasks:
    - {name: Once, command: hostname, run_once: true, register: first}
    - {name: Shared by all, debug: {msg: "{{ first.stdout }}"}}
    - {name: One fails, assert: {that: inventory_hostname != 'gpu02'}}
    - {name: The others go on, debug: {msg: "{{ ansible_play_hosts }} {{ ansible_play_hosts_all }}"}}

- import_playbook: tagged.yml
  vars: {origin: import}
  when: inventory_hostname == 'gpu03'

- name: A failure of run_once is everyone's
  hosts: all:!gpu02
  gather_facts: false
  tasks:
    - {name: Fail once, assert: {that: false}, run_once: true}
    - {name: Not reached, debug: {msg: no}}
