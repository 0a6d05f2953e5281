"""Simulates hosts on one machine, as network namespaces joined by a bridge. It needs root."""

import os
import shutil
import subprocess
from typing import NamedTuple


class Host(NamedTuple):
    enter: list[str]  # A prefix that makes a command run on this host.
    address: str


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


class Network:
    """The bridge is in a namespace of its own too, so the machine's interfaces are left alone."""

    def __init__(self) -> None:
        self._namespaces: list[str] = []
        self._hub = self._add_namespace()
        _run(f"ip -n {self._hub} link add hub up type bridge")

    def _add_namespace(self) -> str:
        name = f"dsv-test-{os.getpid()}-{len(self._namespaces)}"
        _run(f"ip netns add {name}")
        self._namespaces.append(name)
        _run(f"ip -n {name} link set lo up")
        return name

    def add_host(self, megabits: float | None = None) -> Host:
        """With `megabits`, the host's link is limited to that rate in each direction."""
        name = self._add_namespace()
        number = len(self._namespaces)
        address, port = f"10.77.0.{number}", f"port{number}"
        _run(f"ip -n {name} link add eth0 type veth peer {port} netns {self._hub}")
        _run(f"ip -n {self._hub} link set {port} master hub up")
        _run(f"ip -n {name} address add {address}/24 dev eth0")
        _run(f"ip -n {name} link set eth0 up")
        if megabits is not None:
            # The queue is large enough to drop nothing, like a cluster's network. Reno congestion
            # control is used because BBR would not saturate the link.
            _run(f"ip -n {name} route replace 10.77.0.0/24 dev eth0 congctl reno")
            shaper = f"root tbf rate {megabits}mbit burst 16kb limit 8mb"
            _run(f"tc -n {name} qdisc add dev eth0 {shaper}")
            _run(f"tc -n {self._hub} qdisc add dev {port} {shaper}")
        return Host([str(shutil.which("ip")), "netns", "exec", name], address)

    def close(self) -> None:
        for name in self._namespaces:
            _run(f"ip netns delete {name}")


def named(host: Host, name: str) -> list[str]:
    """Returns a prefix like `host.enter` that also sets the host name to `name`."""
    return [*host.enter, "unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]
