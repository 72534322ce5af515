"""Times a playbook of 10 tasks under orch and under Ansible, on the test cluster. Exits 1 below 10 times as fast.

python -m benchmarks.playbook [--hosts N] [--repeat N]
"""

import argparse
import os
import re
import statistics
import sys

from .speed_bench import FULL, Bench, measure

HOSTS = 16
MUST = 10
PLAYBOOK = """
- hosts: all
  gather_facts: false
  vars: {top: /run/bench}
  tasks:
    - file: {path: "{{ top }}/data", state: directory, mode: "0755"}
    - copy: {dest: "{{ top }}/limits.conf", content: "* soft memlock unlimited\\n"}
    - template: {src: rccl.conf.j2, dest: "{{ top }}/rccl.conf"}
    - lineinfile: {path: "{{ top }}/profile", line: "export A=1", regexp: ^export A=, create: true}
    - stat: {path: "{{ top }}/rccl.conf"}
      register: conf
    - command: uname -r
      changed_when: false
    - shell: echo done > {{ top }}/stamp
      args: {creates: "{{ top }}/stamp"}
    - file: {path: "{{ top }}/link", src: data, state: link}
      when: conf.stat.exists
    - copy: {src: rccl.conf.j2, dest: "{{ top }}/data/", mode: "0600"}
    - file: {path: "{{ top }}/old", state: absent}
"""


def commands(hosts):
    """Ansible keeps its default of one shared connection to each host."""
    settings = ["PIPELINING=1", "PYTHON_INTERPRETER=/usr/bin/python3", "SSH_CONTROL_PATH_DIR=/run/ansible"]
    words = ["bench.yml", "-i", ",".join(hosts) + ","]
    ansible = ["env", *(f"ANSIBLE_{setting}" for setting in settings), "ansible-playbook", "--forks", HOSTS]
    return {"orch": ["orch", "play", *words], "ansible": [*ansible, *words]}


def time_from_bare(cluster, argv):
    """From bare hosts and no connection, until the command ends."""
    for host in cluster:
        host.run("rm -rf /run/bench")
    cluster.run(["sh", "-c", 'for socket in /run/ansible/*; do ssh -O exit -S "$socket" host; done'])
    usage = measure(cluster.controller, argv)
    assert set(re.findall(rb"ok=(\d+) +changed=(\d+)", usage.head)) == {(b"10", b"7")}, usage.head
    return usage.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=HOSTS, metavar="N", help="only %(default)s is judged")
    parser.add_argument("--repeat", type=int, default=3, metavar="N", help="rounds after one to warm up")
    arguments = parser.parse_args()
    if min(arguments.hosts, arguments.repeat) < 1:
        parser.error("--hosts and --repeat must be at least 1")
    with Bench(FULL, arguments.repeat, ()) as bench:
        cluster = bench.cluster(arguments.hosts)
        cluster.write("bench.yml", PLAYBOOK)
        cluster.write("rccl.conf.j2", "# {{ inventory_hostname }}\nNCCL_DEBUG=WARN\n")
        tools = commands(cluster.names)
        samples = bench.rounds(tools, lambda tool: time_from_bare(cluster, tools[tool]))
    orch, ansible = (statistics.median(samples[tool]) for tool in tools)
    print(f"10 tasks on {arguments.hosts} hosts; medians of {arguments.repeat} rounds; {os.cpu_count()} cores.")
    print(f"orch {orch:.2f} s, Ansible {ansible:.1f} s: {ansible / orch:.1f} times as fast (needs {MUST})")
    return int(arguments.hosts == HOSTS and ansible / orch < MUST)


if __name__ == "__main__":
    sys.exit(main())
