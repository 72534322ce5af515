"""One node of a Ray cluster that lives as long as its driver: ray_node.py CLUSTER.json DRIVER...

Rank 0 is the head, and ends with the driver's exit code. A worker ends with 0 once the head has gone.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

HEAD = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
ADDRESS = ("[{}]:{}" if ":" in HEAD[0] else "{}:{}").format(*HEAD)
RANK = int(os.environ["NODE_RANK"])


def head_listens():
    """None where the network does not say."""
    try:
        socket.create_connection(HEAD, timeout=5).close()
    except (ConnectionRefusedError, ConnectionResetError):
        return False
    except OSError:
        return None
    return True


@contextmanager
def ray_started(cluster, role):
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += ["--node-ip-address", cluster["addresses"][RANK], "--num-gpus", str(cluster["gpus"][RANK])]
    process = subprocess.Popen(command + cluster["options"] + role, stdin=subprocess.DEVNULL)
    try:
        yield process
    finally:
        process.terminate()  # it stops its own processes; `ray stop` would stop everybody's
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


def wait_until(condition, deadline, trouble, process=None):
    while not condition():
        if process and process.poll() is not None:
            sys.exit(f"orch: `ray start` ended with exit code {process.returncode}")
        if time.monotonic() > deadline:
            sys.exit(f"orch: {trouble()}; raise params.join_timeout, or open Ray's ports between the nodes")
        time.sleep(0.5)


def wait_for_nodes(cluster, deadline, process):
    import ray

    wait_until(head_listens, deadline, lambda: "Ray's head did not start", process)
    ray.init(address=ADDRESS, _node_ip_address=cluster["addresses"][0], logging_level="ERROR", log_to_driver=False)
    wanted = len(cluster["addresses"])

    def joined():
        return sum(node["Alive"] for node in ray.nodes())

    try:
        wait_until(lambda: joined() >= wanted, deadline, lambda: f"{joined()} of {wanted} nodes joined Ray", process)
    finally:
        ray.shutdown()


def run_head(cluster, deadline, driver):
    role = ["--head", "--port", str(HEAD[1]), "--include-dashboard", "false", *cluster["head_options"]]
    with ray_started(cluster, role) as process:
        wait_for_nodes(cluster, deadline, process)
        print("All nodes have joined Ray; starting the driver", flush=True)
        signal.signal(signal.SIGTERM, lambda *_: None)  # the driver gets it too, and may want time to save
        code = subprocess.call([sys.executable, *driver], env={**os.environ, "RAY_ADDRESS": ADDRESS})
    return code if code >= 0 else 128 - code


def run_worker(cluster, deadline):
    wait_until(head_listens, deadline, lambda: f"Ray's head does not answer at {ADDRESS}")
    with ray_started(cluster, ["--address", ADDRESS]) as process:
        while process.poll() is None:
            if head_listens() is False:
                return 0
            time.sleep(1)
    for _ in range(10):  # a head that is shutting down may still listen
        if head_listens() is False:
            return 0
        time.sleep(0.5)
    return f"orch: Ray ended on this node, with exit code {process.returncode}, while the head still ran"


def main():
    with open(sys.argv[1]) as file:
        cluster = json.load(file)
    deadline = time.monotonic() + cluster["join_timeout"]
    return run_worker(cluster, deadline) if RANK else run_head(cluster, deadline, sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
