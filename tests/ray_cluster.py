"""A two-node Ray cluster that talks to nothing but loopback. Run it with `ENVIRONMENT` set.

It prints its address, kills the second node at the first line of input, and stops at the end of it.
"""

import os
import secrets
import sys

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    # Otherwise Ray finds its address by a route to a public DNS server, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


def main(folder):
    os.environ["RAY_TMPDIR"] = folder
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, this process asks cloud metadata servers.
    assert hasattr(Node, "start_api_server")
    Node.start_api_server = lambda *_, **__: None

    # Without a count of none, an accelerator's type is also looked up in cloud metadata.
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"include_dashboard": False, "no_monitor": True}
    cluster = Cluster()
    try:
        cluster.add_node(**node, **head, _system_config=quick)
        second = cluster.add_node(**node)
        print(cluster.address, flush=True)
        if sys.stdin.readline():
            cluster.remove_node(second, allow_graceful=False)
            sys.stdin.read()
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
