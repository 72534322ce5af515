# The modules that write files, in /run/t. Failing items are part of the comparison.
- hosts: gpu01
  gather_facts: false
  ignore_errors: true
  vars:
    t: /run/t
    peers: [{name: a}, {name: b, slots: 4}]
  tasks:
    - name: Folders
      file: {path: "{{ t }}/{{ item.0 }}", state: directory, mode: "{{ item.1 }}", owner: "{{ item.2 | default(omit) }}"}
      loop: [["", "0755"], [deep/er/est, 0750, nobody], [deep, "g+w,o=g"], [empty, "1777"], [gone/below, "u=rwX"]]
    - name: Contents
      copy: {dest: "{{ t }}/{{ item.0 }}", content: "{{ item.1 }}", mode: "{{ item.2 | default(omit) }}"}
      loop:
        - [plain, "one\n"]
        - [plain, "one\n", "0600"]
        - [plain, "two\n"]
        - [json, {a: [1, é]}]
        - [deep/er/file, "", "a+x"]
        - [no/folder, text]
        - [deep, text]
    - name: Sources
      copy: {src: "{{ item.0 }}", dest: "{{ t }}/{{ item.1 }}", mode: "{{ item.2 | default(omit) }}", group: "{{ item.3 | default(omit) }}"}
      loop: [[raw.bin, deep], [tool.sh, new/folder/, preserve, video], ["{{ big }}", big]]
    - {name: Not forced, copy: dest=/run/t/plain content=three force=no mode=0644}
    - {name: From the node, copy: {src: /run/t/plain, dest: /run/t/second, remote_src: true}}
    - name: Validated, with a backup
      copy: {dest: /run/t/second, content: "{{ item }}", validate: grep -q good %s, backup: true}
      loop: [bad, good]
    - name: A template
      template: {src: hosts.conf.j2, dest: "{{ t }}/{{ item }}", mode: "0640"}
      loop: [hosts.conf, deep]
    - name: Links
      file: {state: link, src: "{{ item.0 }}", path: "{{ t }}/{{ item.1 }}", force: "{{ item.2 | default(false) }}"}
      loop:
        - [plain, link]
        - [json, link]
        - [nowhere, dangling]
        - [nowhere, dangling, true]
        - [plain, second]
        - [/run/t/plain, empty, true]
        - [/run/t/plain, deep, true]
    - {name: Through a link, file: {path: /run/t/link, mode: "0604"}}
    - {name: A copy replaces a link, copy: {dest: /run/t/empty, content: "two\n"}}
    - {name: All below, file: {path: /run/t/deep, recurse: true, mode: "u=rwX,go=rX", group: video}}
    - name: States
      file: {path: "{{ t }}/{{ item.0 }}", state: "{{ item.1 }}"}
      loop: [[touched, touch], [touched, touch], [missing, file], [plain, directory], [gone, absent], [gone, absent]]
    - {name: A touch that keeps times, file: path=/run/t/touched state=touch access_time=preserve modification_time=preserve}
    - name: Look
      stat: {path: "{{ t }}/{{ item.0 }}", follow: "{{ item.1 }}", checksum_algorithm: sha256}
      loop: [[link, false], [link, true], [dangling, true]]
    - {name: Lines to edit, copy: {dest: /run/t/lines, content: "a=1\n# note\na=2\nb=1\r\nlast", mode: "0640"}}
    - name: Lines
      lineinfile:
        path: "{{ t }}/{{ item.path | default('lines') }}"
        line: "{{ item.line | default(omit) }}"
        regexp: "{{ item.regexp | default(omit) }}"
        search_string: "{{ item.search | default(omit) }}"
        insertafter: "{{ item.after | default(omit) }}"
        insertbefore: "{{ item.before | default(omit) }}"
        backrefs: "{{ item.backrefs | default(omit) }}"
        create: "{{ item.create | default(omit) }}"
        state: "{{ item.state | default(omit) }}"
      loop:
        - {line: end}
        - {line: a=3, regexp: ^a=}
        - {line: b=1}
        - {line: under, after: ^a=}
        - {line: over, regexp: ^none, before: ^a=}
        - {line: over, regexp: ^none, before: ^a=}
        - {line: top, before: BOF}
        - {line: lost, after: ^none}
        - {line: 'b=\1\1', regexp: '^b=(\d)$', backrefs: true}
        - {line: 'c=\1', regexp: '^c=(\d)$', backrefs: true}
        - {line: "# changed", search: "# no"}
        - {regexp: ^a=, state: absent}
        - {line: first, path: sub/created, create: true}
        - {line: first, path: not-created}
        - {line: first, path: not-created, state: absent}
        - {line: linked, path: link}
