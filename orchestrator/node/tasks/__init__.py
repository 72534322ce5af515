"""The node's side of playbook modules. Each has `apply(task)`, which observes, compares, changes and reports."""
