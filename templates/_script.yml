# What the launchers of your own script have in common.
params:
  script:
    type: path
    positional: true
    help: The Python file to run. The first extra argument may give it.
  module:
    help: A Python module to run, in place of a script.
  options:
    list: true
    default: []
    help: Words for the launcher itself. Extra arguments go to the script.

vars:
  program: "{{ ['-m', module] if module else [script] }}"

checks:
  - require: script or module
    message: there is nothing to run
    fix: Set `params.script`, or end the command line with `-- train.py`.
