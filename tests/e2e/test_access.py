"""dsv with a coordinator that asks for TLS and tokens."""

import shutil
import subprocess

import pytest

from tests.support.programs import ROOT


@pytest.fixture
def secrets(tmp_path):
    """The tokens and the certificate that docker/init makes."""
    if shutil.which("openssl") is None:
        pytest.skip("no openssl")
    init = shutil.copy(ROOT / "docker" / "init", tmp_path)
    subprocess.run([init, tmp_path], check=True, capture_output=True)
    return tmp_path / "secrets"


def test_a_role_limits_what_its_token_may_do(programs, start_cluster, small_job, secrets):
    certificate = secrets / "tls.crt"
    cluster = start_cluster(
        1,
        coordinator_flags=(
            *("--tokens-file", secrets / "tokens"),
            *("--tls-cert", certificate, "--tls-key", secrets / "tls.key"),
        ),
        worker_flags=("--token-file", secrets / "worker-token", "--tls-ca", certificate),
    )
    viewer = (secrets / "viewer-token").read_text()
    assert "--tls-ca" in programs.dsv("list", code=3).stderr

    programs.environment["DSV_TLS_CA"] = str(certificate)
    assert "DSV_TOKEN" in programs.dsv("list", code=4).stderr
    assert viewer not in programs.dsv("list", code=4, DSV_TOKEN=viewer + "x").stderr
    programs.dsv("submit", small_job, code=4, DSV_TOKEN=viewer)

    job = cluster.submit(small_job, "--token-file", secrets / "submitter-token")
    assert "succeeded" in programs.dsv("watch", job, DSV_TOKEN=viewer).stdout
    assert viewer not in cluster.coordinator.output
