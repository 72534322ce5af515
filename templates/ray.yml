summary: A Ray cluster that lives as long as your driver on rank 0.
extends: _script

params:
  options:
    help: Words for `ray start` on every node. Extra arguments go to the driver.
  head_options:
    list: true
    default: []
    help: Words for `ray start` on the head alone.
  join_timeout:
    type: int
    min: 1
    default: 300
    help: Seconds for all nodes to join.
  python:
    default: python3
    help: The Python that has Ray.

env:
  RAY_USAGE_STATS_ENABLED: 0
  RAY_AUTH_MODE: token

# Ray runs any code that reaches its ports, unless it has a token.
tokens: [RAY_AUTH_TOKEN]

checks:
  - expect: not (node.env | select('search', '_VISIBLE_DEVICES$') | list)
    message: a *_VISIBLE_DEVICES variable is set, which conflicts with the ones that Ray gives its workers
    fix: Take it out of `env`.

files:
  cluster.json: |
    {"addresses": {{ nodes | map(attribute='address') | list | tojson }},
     "gpus": {{ nodes | map(attribute='gpus') | map('length') | list | tojson }},
     "options": {{ options | tojson }}, "head_options": {{ head_options | tojson }},
     "join_timeout": {{ join_timeout }}}
  ray_node.py: {from: files/ray_node.py}

command: >-
  {{ python }} {{ file('ray_node.py') }} {{ file('cluster.json') }} {{ program }} {{ args }}
