"""The Python client against a real coordinator."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from dsv.v1 import job_service_pb2 as api
from dsv.v1.job_spec_pb2 import ATTENTION_DENSE

from dsv import Client, JobFailedError, ServiceError


@pytest.fixture(autouse=True)
def _no_settings_of_the_user(monkeypatch):
    for name in ("COORDINATOR", "TOKEN", "TOKEN_FILE", "TLS_CA", "TLS_CERT", "TLS_KEY", "INSECURE"):
        monkeypatch.delenv(f"DSV_{name}", raising=False)


@pytest.fixture
def job(small_data):
    model = {"blocks": 1, "heads": 2, "head_dim": 16, "ffn_dim": 32}
    return {"data": small_data, "steps": 6, "model": model, "scheduling.device": "cpu"}


def refusal(call):
    with pytest.raises(ServiceError) as caught:
        call()
    return caught.value


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1, and its key."""
    files = folder / f"{name}.pem", folder / f"{name}.key"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -days 1"
    subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [*request.split(), *subject, "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


def test_importing_the_package_loads_nothing_heavy(package_environment):
    script = "import sys, dsv; print(*{'torch', 'grpc', 'numpy'} & set(sys.modules), end='')"
    assert subprocess.check_output([sys.executable, "-c", script], env=package_environment) == b""


def test_keys_are_spelled_as_in_a_job_file(start_cluster, small_data, monkeypatch):
    monkeypatch.chdir(small_data.parent)
    prompts = ["null", 'a: "b", [c] # 猫 🐈\n', "long " * 800]
    keys = {"data": Path("data"), "name": "d", "attention": "dense", "seed": None, "output": "~/r"}
    keys |= {"model": {"patch_size": (1, 2, 2), "blocks": 1}, "model.blocks": np.int64(3)}
    keys |= {"sparsity.tail": False, "optimizer.epsilon": 1e-9, "samples.prompts": prompts}
    with Client(start_cluster(0).address) as client:
        spec = client.submit(keys, validate_only=True).spec
    assert (spec.data, spec.output) == (str(small_data), str(Path.home() / "r"))
    assert (spec.name, spec.attention, spec.seed) == ("d", ATTENTION_DENSE, 0)
    assert (spec.model.patch_size, spec.model.blocks) == ([1, 2, 2], 3)
    assert (spec.sparsity.tail, spec.optimizer.epsilon) == (False, 1e-9)
    assert spec.samples.prompts == prompts


def test_a_bad_key_is_named(start_cluster):
    with Client(start_cluster(0).address) as client:
        for keys, message in [
            ({"model": {"block": 1}}, "^unknown key 'model.block' .did you mean model.blocks"),
            ({"attention": "sparse"}, "^attention is 'sparse'; allowed: dsv, dense"),
            ({"steps": 1.5}, "^steps is '1.5'"),
            ({"steps": "1.000"}, "^steps is '1.000'; allowed: a whole number"),
            ({"model": "tiny"}, "^model is 'tiny'; allowed: a section"),
        ]:
            with pytest.raises(ValueError, match=message):
                client.submit(keys)


def test_a_job_file_means_the_same_to_both_clients(start_cluster, programs, tmp_path, small_data):
    (tmp_path / "job.yaml").write_text(
        f"data: {small_data}\nsteps: 10_000\nattention: DSV\nmodel.preset: Tiny\n"
        "parallel.layout: All-Gather\nsparsity: {tail: Off}\ncheckpoint.every_steps: 1e3\n"
        "optimizer.learning_rate: 1e-4\nsamples.prompts: One prompt\n"
    )
    cluster = start_cluster(0)
    with Client(cluster.address) as client:
        ours = client.submit(tmp_path / "job.yaml").spec
        theirs = client.get(cluster.submit("job.yaml")).spec
    ours.output = theirs.output
    assert ours == theirs
    assert (ours.steps, ours.sparsity.tail, ours.samples.prompts) == (10_000, False, ["One prompt"])


def test_a_job_is_submitted_and_watched_to_its_end(start_cluster, job):
    with Client(start_cluster(1).address) as client:
        job_id = client.submit(job).job_id
        events = list(client.watch(job_id))
        assert [event.step.step for event in events if event.HasField("step")] == [1, 2, 3, 4, 5, 6]
        assert list(client.watch(job_id, events[2].sequence)) == events[3:]
        assert Path(client.wait(job_id).checkpoints[-1].path).is_dir()
        assert len(client.sparsity(job_id).snapshot.blocks[0].heads) == 2
        assert any("training" in line.text for line in client.logs(job_id))
        assert [worker.worker_id for worker in client.workers()] == ["w0"]
        client.delete(job_id)
        assert refusal(lambda: client.get(job_id)).code == grpc.StatusCode.NOT_FOUND


def test_submitting_is_checked_and_safe_to_repeat(start_cluster, job):
    with Client(start_cluster(0).address) as client:
        error = refusal(lambda: client.submit(job | {"sparsity.density": 2}))
        assert error.code == grpc.StatusCode.INVALID_ARGUMENT
        assert "sparsity.density" in error.message
        assert client.submit(job, validate_only=True).spec.optimizer.beta1 == 0.9
        ids = [client.submit(job, request_id=str(n % 120)).job_id for n in range(130)]
        assert ids[120:] == ids[:10]
        assert [listed.job_id for listed in client.jobs()] == ids[119::-1]


def test_a_watch_outlives_a_restart_of_the_coordinator(start_cluster, job):
    cluster = start_cluster(0)
    with Client(cluster.address, retry_seconds=600) as client:
        job_id = client.submit(job).job_id
        watch = client.watch(job_id)
        events = [next(watch)]
        assert client.pause(job_id).state == api.JOB_STATE_PAUSED
        cluster.coordinator.kill()
        with Client(cluster.address, retry_seconds=0.3) as impatient:
            error = refusal(lambda: list(impatient.watch(job_id)))
            assert error.code == grpc.StatusCode.UNAVAILABLE
        cluster.start_coordinator()
        assert client.resume(job_id).state == api.JOB_STATE_QUEUED
        client.cancel(job_id)

        events += watch
        assert events == list(client.watch(job_id))
        assert events[-1].state_change.state == api.JOB_STATE_CANCELLED
        with pytest.raises(JobFailedError, match="cancelled"):
            client.wait(job_id)


def test_tokens_and_certificates(start_cluster, job, tmp_path, monkeypatch):
    server, server_key = certificate(tmp_path, "server")
    user, user_key = certificate(tmp_path, "user")
    viewer, submitter = "v" * 32, "s" * 32
    (tmp_path / "tokens").write_text(f"viewer {viewer}\nsubmitter {submitter}\n")
    (tmp_path / "token").write_text(f"{submitter}\n")
    flags = ["--tls-cert", server, "--tls-key", server_key, "--tls-client-ca", user]
    cluster = start_cluster(0, coordinator_flags=[*flags, "--tokens-file", tmp_path / "tokens"])
    monkeypatch.setenv("DSV_COORDINATOR", cluster.address)
    tls = {"tls_ca": server, "tls_cert": user, "tls_key": user_key}

    def submit(**options):
        with Client(retry_seconds=0, **options) as client:
            return client.submit(job)

    assert submit(token_file=tmp_path / "token", **tls).state == api.JOB_STATE_QUEUED
    assert refusal(lambda: submit(**tls)).code == grpc.StatusCode.UNAUTHENTICATED
    monkeypatch.setenv("DSV_TOKEN", viewer)
    assert refusal(lambda: submit(**tls)).code == grpc.StatusCode.PERMISSION_DENIED
    for options in ({}, {"tls_ca": server}, tls | {"tls_ca": user}):
        error = refusal(lambda options=options: submit(token=submitter, **options))
        assert error.code == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("address", "insecure", "expected"),
    [
        ("127.0.0.2:1", False, "plain"),
        ("[::1]:1", False, "plain"),
        ("LOCALHOST:1", False, "plain"),
        ("localhost.example:1", False, "tls"),
        ("192.0.2.1:1", False, "tls"),
        ("192.0.2.1:1", True, "plain"),
    ],
)
def test_only_loopback_goes_without_tls_unasked(monkeypatch, address, insecure, expected):
    opened = []
    monkeypatch.setattr(grpc, "insecure_channel", lambda *_: opened.append("plain"))
    monkeypatch.setattr(grpc, "secure_channel", lambda *_: opened.append("tls"))
    Client(address, insecure=insecure)
    assert opened == [expected]


def test_a_job_file_is_read_as_dsv_reads_it(start_cluster, programs, small_data, tmp_path):
    cluster = start_cluster(0)
    file = tmp_path / "jobs" / "job.yaml"
    file.parent.mkdir()
    file.write_text(
        f"name: 007\ndata: {small_data}\noutput: ../run\nseed:\noptimizer.learning_rate: 1e-4\n"
        "sparsity: {tail: false}\nmodel:\n  patch_size: [1, 4, 4]\n"
    )
    with Client(cluster.address) as client:
        ours = client.submit(str(file))
        assert ours.job_id == programs.query("list")["jobs"][0]["job_id"]
        client.cancel(ours.job_id)
        assert client.get(cluster.submit(file)).spec == ours.spec
        file.write_text("steps: 1\nsteps: 2\n")
        with pytest.raises(ValueError, match=r"job\.yaml: line 2: 'steps' is given twice"):
            client.submit(file)


def test_closing_ends_a_watch_on_another_thread(start_cluster, job):
    client = Client(start_cluster(0).address)
    job_id = client.submit(job).job_id
    events = client.watch(job_id)
    next(events)
    with ThreadPoolExecutor() as pool:
        rest, waiting = pool.submit(list, events), pool.submit(client.wait, job_id)
        client.get(job_id)
        client.close()
        assert not any(event.HasField("step") for event in rest.result(60))
        with pytest.raises(ServiceError, match="the client was closed"):
            waiting.result(60)
