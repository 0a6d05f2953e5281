"""The chart's pods, as the API server stores them, run from the real images on separate hosts."""

import base64
import json
import os
import shutil
import signal

import pytest

from tests.support.images import run
from tests.support.pods import Node
from tests.support.programs import ROOT, read_metrics, wait_until

pytestmark = pytest.mark.root

STEPS = 600
JOB = f"""
data: /data/prepared
steps: {STEPS}
model: {{blocks: 1, heads: 3, head_dim: 16, ffn_dim: 32}}
sparsity: {{max_dense_steps: 4, dense_above: 1, density: 0.5}}
parallel: {{ranks: 2}}
"""


def evict(process):
    (daemon,) = (
        pid for pid, name in process.family().items() if name in ("dsv-worker", "dsv-coordinator")
    )
    os.kill(daemon, signal.SIGTERM)
    assert process.finish() == 0, process.output


def test_the_pods_finish_a_job_through_an_upgrade(
    programs, kubernetes, images, network, demo_videos
):
    kubernetes.make_namespace("cpu")
    kubernetes.helm(
        *("install", "cpu", "--values", ROOT / "deploy/helm/dsv/values-cpu.yaml"),
        *("--set", "prepare.enabled=true", "--set", "prepare.args={--frames,8,--size,32x32}"),
    )
    pods = kubernetes.wait_for_pods("cpu", 4)
    (coordinator,) = (name for name in pods if "coordinator" in name)
    workers = [name for name in pods if "worker" in name]
    secrets = kubernetes.objects("secrets", "cpu")
    node = Node(programs, images, network, secrets)
    storage = node.claim("dsv-storage")
    shutil.copytree(demo_videos, storage / "clips")
    (storage / "clips").chmod(0o755)

    (prepare,) = (node.start(pod) for name, pod in pods.items() if "prepare" in name)
    assert prepare.finish() == 0, prepare.output

    authority = programs.folder / "ca.crt"
    authority.write_bytes(base64.b64decode(secrets["dsv-tls"]["data"]["ca.crt"]))
    token = base64.b64decode(secrets["dsv-tokens"]["data"]["submitter-token"]).decode()

    def is_ready(name):
        """Asks as the pod's readiness probe does."""
        (container,) = pods[name]["spec"]["containers"]
        probe = container["readinessProbe"]["httpGet"]
        (port,) = (
            port["containerPort"] for port in container["ports"] if port["name"] == probe["port"]
        )
        url = f"{probe['scheme'].lower()}://127.0.0.1:{port}{probe['path']}"
        curl = ("curl", "--fail", "--noproxy", "*", "--cacert", authority, url)
        return programs.start(*node.hosts[name][0], *curl).finish() == 0

    def start(name):
        process = node.start(pods[name])
        node.route("dsv-coordinator", coordinator)
        process.wait_until(lambda: is_ready(name), f"{name} was ready")
        return process

    def dsv(*arguments):
        """Inside the coordinator's network, where `kubectl port-forward` would arrive."""
        program = images.root_of("coordinator") / "usr/bin/dsv"
        environment = programs.environment | {"DSV_TLS_CA": str(authority), "DSV_TOKEN": token}
        return run(*node.hosts[coordinator][0], program, *arguments, env=environment, timeout=600)

    running = {name: start(name) for name in (coordinator, *workers)}
    (programs.folder / "job.yaml").write_text(JOB)
    job = dsv("submit", programs.folder / "job.yaml")
    output = storage / "runs" / job

    for name in reversed(running):
        reached = len(read_metrics(output))
        wait_until(lambda goal=reached + 5: len(read_metrics(output)) >= goal, "further steps")
        evict(running[name])
        start(name)

    events = list(map(json.loads, dsv("watch", job, "--json").splitlines()))
    assert events[-1]["attempt"] == 3
    # Had a checkpoint been missed, steps would have been taken twice.
    steps = [int(event["step"]["step"]) for event in events if "step" in event]
    assert steps == list(range(1, STEPS + 1))
