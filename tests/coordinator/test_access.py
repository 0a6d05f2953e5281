"""Listeners, TLS, roles and roots."""

import base64
import contextlib
import json
import signal
import ssl
import subprocess
from urllib.error import HTTPError

import pytest
from grpc import StatusCode

from dsv.client import Client, ServiceError
from tests.support.service import FAKE_TRAINER, http_get, write_fake_data

TOKENS = {role: f"{role}-0123456789abcdef" for role in ("viewer", "submitter", "worker")}
FREE_PORTS = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
SECURE = ("--tls-cert", "server.pem", "--tls-key", "server.key", "--tokens-file", "tokens")


@pytest.fixture
def credentials(tmp_path):
    """Self-signed certificates for a server and a client, and a token of each role."""
    for name in ("server", "client"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        command += f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 "
        command += f"-out {name}.pem -keyout {name}.key"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "tokens").write_text("".join(f"{role} {TOKENS[role]}\r\n" for role in TOKENS))
    for role, token in TOKENS.items():
        (tmp_path / role).write_text(f"{token}\n")
    return tmp_path


def code_of(call):
    try:
        call()
    except ServiceError as error:
        return error.code
    except HTTPError as error:
        with contextlib.closing(error):
            return error.code
    return StatusCode.OK


def worker_flags(addresses, role):
    flags = ("--coordinator", addresses["grpc"], "--device", "cpu", "--trainer", FAKE_TRAINER)
    return (*flags, "--http-listen", "127.0.0.1:0", "--tls-ca", "server.pem", "--token-file", role)


@pytest.mark.parametrize(
    "arguments",
    [
        ("dsv-coordinator", "--state-dir", "s", "--listen", "0.0.0.0:0"),
        ("dsv-coordinator", "--state-dir", "s", "--http-listen", "[::]:0", *SECURE[:4]),
        ("dsv-coordinator", "--state-dir", "s", "--listen", "0.0.0.0:0", *SECURE[4:]),
        ("dsv-worker", "--trainer", FAKE_TRAINER, "--http-listen", "0.0.0.0:0"),
    ],
)
@pytest.mark.usefixtures("credentials")
def test_an_address_beyond_loopback_needs_tls_and_tokens(programs, arguments):
    process = programs.start(*arguments)
    assert process.finish() == 2
    assert "can be reached from other machines" in process.output


def test_each_role_may_do_its_own_work_and_no_other(programs, credentials):
    coordinator, addresses = programs.start_daemon(
        "dsv-coordinator", "--state-dir", "state", *FREE_PORTS, *SECURE
    )
    impostor = programs.start("dsv-worker", *worker_flags(addresses, "submitter"))
    assert impostor.finish() == 1
    assert "this needs a worker token" in impostor.output
    worker, _ = programs.start_daemon("dsv-worker", *worker_flags(addresses, "worker"))

    def connect(token):
        return Client(addresses["grpc"], token=token, tls_ca=credentials / "server.pem")

    spec = {"data": write_fake_data(credentials / "data"), "steps": 3}
    with connect(TOKENS["submitter"]) as client:
        job_id = client.wait(client.submit(spec).job_id).job_id
    denied, unknown = StatusCode.PERMISSION_DENIED, StatusCode.UNAUTHENTICATED
    context = ssl.create_default_context(cafile=credentials / "server.pem")
    for token, read, write, page in [
        (TOKENS["viewer"], StatusCode.OK, denied, StatusCode.OK),
        (TOKENS["worker"], denied, denied, 403),
        ("guess-0123456789abcdef", unknown, unknown, 401),
        ("", unknown, unknown, 401),
    ]:
        with connect(token) as client:
            reads = (
                client.get,
                client.sparsity,
                client.wait,
                lambda job, c=client: list(c.logs(job)),
            )
            reads += (lambda _, c=client: list(c.jobs()), lambda _, c=client: list(c.workers()))
            writes = client.cancel, client.pause, client.resume, client.delete
            writes += (lambda _, c=client: c.submit(spec),)
            assert {code_of(lambda verb=verb: verb(job_id)) for verb in reads} == {read}
            assert {code_of(lambda verb=verb: verb(job_id)) for verb in writes} == {write}
        login = base64.b64encode(f"anyone:{token}".encode()).decode()
        for header in (f"Bearer {token}", f"Basic {login}"):
            url = f"{addresses['dashboard']}metrics"
            assert code_of(lambda u=url, h=header: http_get(u, context, Authorization=h)) == page
    assert http_get(f"{addresses['dashboard']}healthz", context) == "ok\n"
    with Client(addresses["grpc"], token=TOKENS["viewer"], retry_seconds=0) as plain:
        assert code_of(lambda: plain.get(job_id)) == StatusCode.UNAVAILABLE

    coordinator.signal(signal.SIGTERM)
    assert coordinator.finish() == 0
    assert "0123456789abcdef" not in coordinator.output + worker.output + impostor.output


def test_client_certificates_can_be_required(programs, credentials):
    flags = ("--state-dir", "state", *FREE_PORTS, *SECURE, "--tls-client-ca", "client.pem")
    _, addresses = programs.start_daemon("dsv-coordinator", *flags)
    certificate = ("--tls-cert", "client.pem", "--tls-key", "client.key")
    programs.start_daemon("dsv-worker", *worker_flags(addresses, "worker"), *certificate)
    options = {"token": TOKENS["viewer"], "tls_ca": credentials / "server.pem", "retry_seconds": 0}
    with Client(addresses["grpc"], **options) as client:
        assert code_of(lambda: list(client.workers())) == StatusCode.UNAVAILABLE


def test_without_tokens_pages_are_served_only_as_localhost(start_service):
    url = f"http://{start_service().addresses['http']}/metrics"
    assert "dsv_build_info" in http_get(url, Host="localhost:7471")
    assert code_of(lambda: http_get(url, Host="rebound.example")) == 403


def test_a_jobs_paths_stay_within_the_roots(start_service, tmp_path):
    root, outside = tmp_path / "root", write_fake_data(tmp_path / "root-not")
    data = write_fake_data(root / "data")
    service = start_service(1, ("--root", root))
    (root / "out").symlink_to(outside)
    (root / "dangling").symlink_to(outside / "new")
    (root / "in").symlink_to("data")
    linked = write_fake_data(root / "linked")
    (linked / "a").unlink()
    (linked / "a").symlink_to(outside / "a")
    for keys in (
        {"data": outside},
        {"data": root / "out"},
        {"data": linked},
        {"data": data, "output": root / "dangling"},
        {"data": data, "checkpoint__resume_from": outside},
        {"data": data, "model__pretrained": root / "out"},
    ):
        assert code_of(lambda keys=keys: service.run(**keys)) == StatusCode.PERMISSION_DENIED
    assert service.finish(service.run(data=root / "in", output=root / "run")).spec.data == str(data)


def test_the_default_output_and_the_datas_encoders_stay_in_the_root(start_service, tmp_path):
    root = tmp_path / "root"
    data = write_fake_data(root / "data")
    service = start_service(0, ("--root", root))
    assert service.output(service.run(data=data)).parent == root / "runs"

    manifest = json.loads((data / "manifest.json").read_text())
    (tmp_path / "secret").mkdir()
    for model in (str(tmp_path / "secret"), "secret", "../secret", "~/secret"):
        (data / "manifest.json").write_text(json.dumps(manifest | {"model": model}))
        with pytest.raises(ServiceError, match="the `model` in the data's manifest"):
            service.run(data=data, samples__every_steps=5, samples__prompts=["a cat"])
    (data / "manifest.json").write_text(json.dumps(manifest | {"model": "Wan-AI/Wan2.1"}))
    service.run(data=data, samples__every_steps=5, samples__prompts=["a cat"])
