"""Code that runs on the nodes, where this package is named `orch_node`.

Standard library only, Python 3.8, relative imports. Every launch pays for these imports on every node, so modules on
the launch path (helper, facts, probes, supervisor) do without `typing`, `dataclasses`, `pathlib` and `subprocess`,
and take the rest from `lean`.
"""
