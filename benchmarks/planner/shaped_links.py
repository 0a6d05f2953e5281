"""Checks the planner against real processes on links that `tc` has slowed. It needs root.

Each node is a network namespace with one link, which its CPU ranks share.

    python -m benchmarks.planner.shaped_links
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from typing import Any

from reference.hosts import Network, named
from reference.plans import BUILD

# Two dense heads among sparse ones, in an order that Ulysses splits unevenly between the ranks.
SPARSITIES = [[0, 0, 0.7, 0.8, 0.85, 0.9, 0.9, 0.95]]
SPEED_TOLERANCE = 0.15
TIME_TOLERANCE = 0.20
CHOICE_TOLERANCE = 0.05


def run(megabits: float, nodes: int, ranks_per_node: int, *options: object) -> dict[str, Any]:
    """The JSON of `layout_benchmark`, which takes the `options`."""
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(contextlib.closing(Network()))
        heads = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".json"))
        json.dump(SPARSITIES, heads)
        heads.flush()
        if "--sparsity" not in options:
            options += ("--sparsity", heads.name)
        hosts = [network.add_host(megabits) for _ in range(nodes)]
        ranks = []
        for rank in range(nodes * ranks_per_node):
            node = rank // ranks_per_node
            command = [*named(hosts[node], f"node{node}"), BUILD / "test-bin/layout_benchmark"]
            flags = ["--rank", rank, "--ranks", nodes * ranks_per_node, "--device", "cpu", "--json"]
            flags += ["--store", hosts[0].address, "--address", hosts[node].address]
            process = subprocess.Popen(
                [str(word) for word in (*command, *flags, *options)],
                stdout=subprocess.PIPE,
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        output = ranks[0].communicate()[0]
        if ranks[0].returncode != 0:
            raise RuntimeError("layout_benchmark failed")
        result: dict[str, Any] = json.loads(output)
        return result


def report(megabits: float, ranks_per_node: int, result: dict[str, Any]) -> bool:
    """Prints the results at one link speed, and returns whether they are within the tolerances."""
    measured_rate = 1e3 * result["inter_node_gbps"] * ranks_per_node
    layouts = result["layouts"]
    fastest = min(each["measured_seconds"] for each in layouts.values())
    regret = layouts["planned"]["measured_seconds"] / fastest - 1
    good = abs(measured_rate / megabits - 1) <= SPEED_TOLERANCE and regret <= CHOICE_TOLERANCE
    print(f"\n{megabits:g} Mb/s set, {measured_rate:.1f} measured; load {os.getloadavg()[0]:.1f}")
    print("layout             measured ms  predicted  error  without overlap  MB between nodes")
    for name, each in layouts.items():
        error = each["predicted_seconds"] / each["measured_seconds"] - 1
        good &= abs(error) <= TIME_TOLERANCE
        serial = each["predicted_compute_seconds"] + each["predicted_link_seconds"]
        print(
            f"{name:18} {1e3 * each['measured_seconds']:11.0f}"
            f" {1e3 * each['predicted_seconds']:10.0f} {error:+6.0%} {1e3 * serial:16.0f}"
            f" {each['counted_bytes_between_nodes'] / 1e6:17.2f}"
        )
    print(f"the planner's choice takes {regret:.1%} longer than the fastest", flush=True)
    return bool(good)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other options go to layout_benchmark."
    )
    parser.add_argument("--megabits", type=float, nargs="+", default=[12, 18, 27])
    parser.add_argument("--nodes", type=int, default=3)
    parser.add_argument("--ranks-per-node", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--head-dim", type=int, default=64)
    arguments, options = parser.parse_known_args()
    if os.geteuid() != 0:
        sys.exit("error: making network namespaces needs root")
    options += ["--tokens", arguments.tokens, "--head-dim", arguments.head_dim]
    shape = (arguments.nodes, arguments.ranks_per_node)
    passed = [report(rate, shape[1], run(rate, *shape, *options)) for rate in arguments.megabits]
    if not all(passed):
        sys.exit("error: a figure is outside its tolerance")


if __name__ == "__main__":
    main()
