"""Weights & Biases' own client, offline or against a server on this machine that refuses it."""

import http.server
import threading

import pytest

from dsv.wandb_log import figures_of
from reference.trainer import Attempt, train

KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.fixture
def job(small_data, tmp_path, monkeypatch):
    for folder in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "wandb"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    return {"data": str(small_data), "steps": 3, "model": {"blocks": 1}, "wandb": {"project": "p"}}


@pytest.fixture
def refusing_server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401, f"{KEY} is no key of ours")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        yield
        server.shutdown()


def assert_key_is_nowhere(run):
    assert KEY not in str(run.events)
    files = [file for file in run.folder.rglob("*") if file.is_file()]
    assert not [file for file in files if KEY.encode() in file.read_bytes()]


@pytest.mark.usefixtures("refusing_server")
def test_losses_sparsity_and_samples_are_logged(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = train(job | {"samples": {"every_steps": 3, "denoising_steps": 1}}, tmp_path / "run")
    [record] = run.folder.glob("wandb/offline-run-*/*.wandb")
    logged = record.read_bytes()
    for loss in run.figures("loss"):
        assert repr(loss).encode() in logged
    assert b"kept_mass" in logged
    assert len(list(record.parent.rglob("*.mp4"))) == 1
    assert_key_is_nowhere(run)


def test_a_gradient_check_is_logged():
    step = {"step": "8", "gradient_check": {"cosine": 0.9, "target_cosine": 0.95}}
    logged = {"step": 8, "gradient_check/cosine": 0.9, "gradient_check/target_cosine": 0.95}
    assert figures_of({"step": step}) == logged


@pytest.mark.usefixtures("refusing_server")
def test_a_refused_key_only_warns(job, tmp_path):
    with Attempt(job | {"steps": 10**6}, tmp_path / "run") as run:
        while not any("Weights & Biases" in warning for warning in run.all("warning")):
            run.wait_for_step(len(run.all("step")) + 1)
        run.wait_for_step(len(run.all("step")) + 2)
        run.send({"stop": {}})
        run.finish()
    assert "error: Weights & Biases" in run.logs()
    assert_key_is_nowhere(run)
