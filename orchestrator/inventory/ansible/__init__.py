"""Ansible inventories: YAML and INI, with group_vars and host_vars, read as `ansible-inventory` reads them."""
