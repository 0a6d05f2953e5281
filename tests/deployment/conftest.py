import json
import os
import shutil
import subprocess

import pytest

from reference.hosts import Network
from tests.support.images import Images, run
from tests.support.programs import ROOT, Programs, wait_until


@pytest.fixture(scope="session", autouse=True)
def _asked_for():
    if "DSV_TEST_IMAGES" not in os.environ:
        pytest.skip("scripts/test-deployment runs these")


@pytest.fixture(scope="session")
def images():
    images = Images(os.environ["DSV_TEST_IMAGES"], os.environ.get("DSV_TEST_PACKAGES"))
    yield images
    images.close()


@pytest.fixture(scope="session")
def network():
    network = Network()
    yield network
    network.close()


class Kubernetes:
    """A real API server and its controllers, with no nodes, on a host of `network`."""

    def __init__(self, programs, network):
        self._enter, address = network.add_host()
        folder = programs.folder
        self._environment = os.environ | {"KUBECONFIG": str(folder / "kubeconfig")}
        token = os.urandom(16).hex()
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        authority = folder / "certs" / "apiserver.crt"
        server = {"server": f"https://{address}:6443", "certificate-authority": str(authority)}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

        programs.start(*self._enter, shutil.which("etcd"), "--data-dir=etcd")
        api = programs.start(
            *(*self._enter, shutil.which("kube-apiserver"), "--etcd-servers=http://127.0.0.1:2379"),
            *(f"--advertise-address={address}", "--cert-dir=certs", "--token-auth-file=tokens.csv"),
            *("--service-account-key-file=accounts.key", "--service-account-issuer=https://test"),
            *("--service-account-signing-key-file=accounts.key", "--endpoint-reconciler-type=none"),
        )
        ready = ("kubectl", "get", "--raw=/readyz")
        api.wait_until(lambda: self.attempt(*ready).returncode == 0, "the API server was ready")
        programs.start(
            *(*self._enter, shutil.which("kube-controller-manager"), "--kubeconfig=kubeconfig"),
            *("--leader-elect=false", "--secure-port=0"),
        )

    def attempt(self, *command, stdin=None):
        words = [*self._enter, *map(str, command)]
        return subprocess.run(
            words, input=stdin, env=self._environment, capture_output=True, text=True
        )

    def run(self, *command, stdin=None):
        """Fails on a warning too."""
        done = self.attempt(*command, stdin=stdin)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return done.stdout

    def make_namespace(self, name, profile="restricted"):
        self.run("kubectl", "create", "namespace", name)
        labels = [f"pod-security.kubernetes.io/{mode}={profile}" for mode in ("enforce", "warn")]
        self.run("kubectl", "label", "namespace", name, *labels)

    def helm(self, verb, namespace, *flags):
        chart = ROOT / "deploy" / "helm" / "dsv"
        return self.run("helm", verb, "dsv", chart, "--namespace", namespace, *flags)

    def objects(self, kind, namespace):
        listing = json.loads(self.run("kubectl", "get", kind, "-n", namespace, "-o", "json"))
        return {item["metadata"]["name"]: item for item in listing["items"]}

    def wait_for_pods(self, namespace, count):
        wait_until(lambda: len(self.objects("pods", namespace)) == count, f"{count} pods", 120)
        return self.objects("pods", namespace)


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory, network):
    programs = Programs(tmp_path_factory.mktemp("kubernetes"))
    try:
        yield Kubernetes(programs, network)
    finally:
        programs.close()
