- name: Tagged
  hosts: "{{ target | default('all') }}"
  gather_facts: false
  tags: outer
  vars: {origin: play}
  tasks:
    - {name: Inherits, debug: {msg: "{{ origin }}"}}
    - {name: Two tags, debug: {msg: two}, tags: "a, b"}
    - {name: Always, debug: {msg: always}, tags: [always]}
    - {name: Never, debug: {msg: never}, tags: [never, c]}
- name: Untagged
  hosts: workers[0],nowhere
  tasks:
    - {name: No tag, debug: {msg: none}}
    - {name: One tag, debug: {msg: a}, tags: a}
- name: Facts of a tagged play
  hosts: "gpu*:&workers[-1]"
  tags: outer
