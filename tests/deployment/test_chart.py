"""The Helm chart against a real API server."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.images import run
from tests.support.programs import ROOT, wait_until

pytestmark = pytest.mark.root

CHART = ROOT / "deploy" / "helm" / "dsv"
STRICT_APPLY = ("kubectl", "apply", "--dry-run=server", "--warnings-as-errors", "-f", "-")


def operator_kind(kind):
    """Lets the server take a kind of the Prometheus Operator's; it does not check its fields."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"plural": f"{kind.lower()}s", "kind": kind},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


EVERY_OPTION = """
images: {pullSecrets: [registry], tag: "1"}
user: 1000000000
supplementalGroups: [2000]
environmentSecrets: [hub, wandb]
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
    for kind in ("ServiceMonitor", "PrometheusRule"):
        kubernetes.run("kubectl", "apply", "-f", "-", stdin=json.dumps(operator_kind(kind)))
    kubernetes.run("kubectl", "wait", "--for=condition=established", "crd", "--all")
    (tmp_path / "every.yaml").write_text(EVERY_OPTION)
    for values in (CHART / "values.yaml", CHART / "values-cpu.yaml", tmp_path / "every.yaml"):
        rendered = kubernetes.helm("template", "options", "--values", values)
        kubernetes.run(*STRICT_APPLY, "-n", "options", stdin=rendered)
    assert "kind: ServiceMonitor" in rendered
    assert "alert: DsvWaitingForStorage" in rendered
    assert "kind: Secret" not in rendered
    assert "completionMode: Indexed" in rendered
    assert '"--part=$(JOB_COMPLETION_INDEX)/3"' in rendered


def test_workers_that_allow_programs_mount_no_token(kubernetes):
    kubernetes.make_namespace("programs")
    only = ("--show-only", "templates/worker.yaml")
    rendered = kubernetes.helm("template", "programs", "--set", "worker.allowPrograms=true", *only)
    kubernetes.run(*STRICT_APPLY, "-n", "programs", stdin=rendered)
    assert "--allow-programs" in rendered
    assert "DSV_WORKER_TOKEN" in rendered
    assert "/etc/dsv/tokens" not in rendered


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
    (pod,) = (pod for name, pod in kubernetes.wait_for_pods("gpus", 2).items() if "worker" in name)
    (worker,) = pod["spec"]["containers"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    before = secrets()
    kubernetes.helm("upgrade", "gpus", "--set", "worker.replicas=3")
    kubernetes.wait_for_pods("gpus", 4)
    assert secrets() == before


def test_an_upgrade_adds_a_name_under_the_same_authority(kubernetes, tmp_path):
    def files():
        data = kubernetes.objects("secrets", "names")["dsv-tls"]["data"]
        return {name: base64.b64decode(text) for name, text in data.items()}

    kubernetes.make_namespace("names")
    kubernetes.helm("install", "names", "--set", "tls.extraNames={my-dsv.example}")
    (tmp_path / "ca.crt").write_bytes(files()["ca.crt"])
    both = ("--set", "tls.extraNames={my-dsv.example,dsv.example}")
    kubernetes.helm("upgrade", "names", *both)
    renewed = files()
    (tmp_path / "tls.crt").write_bytes(renewed["tls.crt"])
    verify = (
        "openssl",
        "verify",
        "-CAfile",
        "ca.crt",
        "-verify_hostname",
        "dsv.example",
        "tls.crt",
    )
    run(*verify, cwd=tmp_path)
    kubernetes.helm("upgrade", "names", *both)
    assert files() == renewed


def test_an_upgrade_grows_the_state(kubernetes):
    kubernetes.make_namespace("growth")
    growing = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "provisioner": "a.b/c"}
    growing |= {"metadata": {"name": "growing"}, "allowVolumeExpansion": True}
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "state"}}
    volume["spec"] = {"capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]}
    volume["spec"] |= {"storageClassName": "growing", "csi": {"driver": "a.b", "volumeHandle": "a"}}
    for item in (growing, volume):
        kubernetes.run("kubectl", "apply", "-f", "-", stdin=json.dumps(item))
    flags = ("--set", "coordinator.state.storageClass=growing")
    kubernetes.helm("install", "growth", *flags)
    claim = "state-dsv-coordinator-0"
    kubernetes.run(
        "kubectl", "wait", "-ngrowth", "--for=jsonpath={.status.phase}=Bound", "pvc", claim
    )
    kubernetes.helm("upgrade", "growth", *flags, "--set", "coordinator.state.size=20Gi")
    requests = kubernetes.objects("pvc", "growth")[claim]["spec"]["resources"]["requests"]
    assert requests == {"storage": "20Gi"}


def test_a_standby_needs_postgresql_and_no_volume(kubernetes):
    standby = ("--set", "coordinator.standby=true")
    assert (
        "needs coordinator.postgres"
        in kubernetes.attempt("helm", "template", CHART, *standby).stderr
    )
    kubernetes.make_namespace("pair")
    kubernetes.helm("install", "pair", *standby, "--set", "coordinator.postgres.existingSecret=pg")
    pods = kubernetes.wait_for_pods("pair", 3)
    first, _ = (pod["spec"] for name, pod in pods.items() if "coordinator" in name)
    assert first["containers"][0]["env"][0]["name"] == "DSV_DATABASE"
    assert list(kubernetes.objects("pvc", "pair")) == ["dsv-storage"]


def test_an_upgrade_to_a_standby_can_be_waited_for(kubernetes, tmp_path):
    """There is no kubelet, so the test marks as ready the pods whose probe would pass."""

    def has_finished():
        leader = None
        for name, pod in kubernetes.objects("pods", "waiting").items():
            is_coordinator = "coordinator" in name
            leader = leader or (is_coordinator and name)
            path = pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
            if not is_coordinator or name == leader or path == "/healthz":
                status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
                patch = ("--subresource=status", "-p", json.dumps({"status": status}))
                kubernetes.attempt("kubectl", "patch", "pod", name, "-nwaiting", *patch)
        return upgrade.done()

    kubernetes.make_namespace("waiting")
    flags = ("--set", "storage.existingClaim=shared,coordinator.postgres.existingSecret=pg")
    kubernetes.helm("install", "waiting", *flags)
    with ThreadPoolExecutor() as pool:
        standby = ("--set", "coordinator.standby=true", "--wait")
        upgrade = pool.submit(kubernetes.helm, "upgrade", "waiting", *flags, *standby)
        wait_until(has_finished, "the upgrade")
    upgrade.result()

    deployments = kubernetes.objects("deployments", "waiting")
    assert [each["status"]["readyReplicas"] for each in deployments.values()] == [1, 1, 1]
    arguments = deployments["dsv-worker"]["spec"]["template"]["spec"]["containers"][0]["args"]
    assert "--coordinator=dsv-coordinator:7470,dsv-coordinator-2:7470" in arguments
    assert "dsv-coordinator-2" in kubernetes.objects("services", "waiting")
    certificate = kubernetes.objects("secrets", "waiting")["dsv-tls"]["data"]["tls.crt"]
    (tmp_path / "tls.crt").write_bytes(base64.b64decode(certificate))
    check = ("-in", tmp_path / "tls.crt", "-noout", "-checkhost", "dsv-coordinator-2")
    assert "does match" in run("openssl", "x509", *check)


def test_secrets_give_variables_to_workers_and_to_prepare(kubernetes):
    kubernetes.make_namespace("keys")
    kubernetes.helm("install", "keys", "--set", "environmentSecrets={hub},prepare.enabled=true")
    for name, pod in kubernetes.wait_for_pods("keys", 3).items():
        expected = None if "coordinator" in name else [{"secretRef": {"name": "hub"}}]
        assert pod["spec"]["containers"][0].get("envFrom") == expected
