"""The Helm chart against a real API server."""

import json

import pytest

from tests.support.programs import ROOT

CHART = ROOT / "deploy" / "helm" / "dsv"
STRICT_APPLY = ("kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")

# Lets the server take the Prometheus Operator's kind; it does not check that kind's fields.
SERVICE_MONITOR_KIND = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"plural": "servicemonitors", "kind": "ServiceMonitor"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}

EVERY_OPTION = """
images: {pullSecrets: [registry], tag: "1"}
user: 1000000000
storage: {existingClaim: shared}
tokens: {existingSecret: our-tokens}
tls: {existingSecret: our-tls}
coordinator: {state: {storageClass: fast}, extraArgs: [--log-format=text], nodeSelector: {a: b}}
worker: {gpus: 8, runtimeClassName: nvidia, env: {NCCL_IB_TIMEOUT: 22}, podAnnotations: {a: b}}
networkPolicy: {clients: [{ipBlock: {cidr: 10.0.0.0/8}}], scrapers: []}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
prepare: {enabled: true, parts: 3, gpus: 1, args: [--frames, 81]}
"""


def test_every_option_passes_the_restricted_profile(kubernetes, tmp_path):
    kubernetes.make_namespace("options")
    kubernetes.run("kubectl", "apply", "-f", "-", stdin=json.dumps(SERVICE_MONITOR_KIND))
    kubernetes.run("kubectl", "wait", "--for=condition=established", "crd", "--all")
    (tmp_path / "every.yaml").write_text(EVERY_OPTION)
    for values in (CHART / "values.yaml", CHART / "values-cpu.yaml", tmp_path / "every.yaml"):
        rendered = kubernetes.helm("template", "options", "--values", values)
        kubernetes.run(*STRICT_APPLY, "-n", "options", stdin=rendered)
    assert "kind: ServiceMonitor" in rendered
    assert "kind: Secret" not in rendered


def test_rdma_needs_the_privileged_profile(kubernetes):
    kubernetes.make_namespace("strict")
    kubernetes.make_namespace("lenient", "privileged")
    rendered = kubernetes.helm("template", "strict", "--set", "worker.rdma.enabled=true")
    assert "IPC_LOCK" in kubernetes.attempt(*STRICT_APPLY, "-n", "strict", stdin=rendered).stderr
    kubernetes.run(*STRICT_APPLY, "-n", "lenient", stdin=rendered)


@pytest.mark.parametrize("setting", ["worker.gpu=1", "worker.gpus=-1", "storage.mountPath=data"])
def test_the_schema_refuses_bad_values(kubernetes, setting):
    assert "schema" in kubernetes.attempt("helm", "template", CHART, "--set", setting).stderr


def test_pods_are_created_and_an_upgrade_keeps_the_secrets(kubernetes):
    def secrets():
        found = kubernetes.objects("secrets", "gpus")
        return [found[name]["data"] for name in ("dsv-tokens", "dsv-tls")]

    kubernetes.make_namespace("gpus")
    kubernetes.helm("install", "gpus", "--set", "worker.gpus=8")
    (worker,) = kubernetes.wait_for_pods("gpus", 2)["dsv-worker-0"]["spec"]["containers"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    before = secrets()
    kubernetes.helm("upgrade", "gpus", "--set", "worker.replicas=3")
    kubernetes.wait_for_pods("gpus", 4)
    assert secrets() == before
