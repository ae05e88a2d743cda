"""Test hosts in network namespaces. They share a bridge in a separate namespace, with no route to any other network."""

import json
import secrets
import subprocess
from contextlib import ExitStack


def run_ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address
        self.prefix = ("ip", "netns", "exec", namespace)

    def read_received_bytes(self):
        """Return the link's receive counter, which excludes loopback traffic."""
        return json.loads(run_ip("-n", self.namespace, "-j", "-s", "link", "show", "eth0"))[0]["stats64"]["rx"]["bytes"]

    def disconnect_link(self):
        run_ip("-n", self.namespace, "link", "set", "eth0", "down")


class NamespaceNetwork(ExitStack):
    def __init__(self):
        super().__init__()
        self._name = f"zmr-{secrets.token_hex(3)}"
        self._host_count = 0
        self._switch = self._create_namespace("switch")
        run_ip("-n", self._switch, "link", "add", "name", "bridge0", "up", "type", "bridge")

    def add_host(self):
        self._host_count += 1
        host, port = (
            Host(self._create_namespace(self._host_count), f"10.77.0.{self._host_count}"),
            f"port{self._host_count}",
        )
        run_ip("-n", self._switch, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.namespace)
        run_ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
        run_ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            run_ip("-n", host.namespace, "link", "set", link, "up")
        return host

    def _create_namespace(self, suffix):
        name = f"{self._name}-{suffix}"
        run_ip("netns", "add", name)
        self.callback(run_ip, "netns", "delete", name)
        return name
