"""Owners, limits, and what the machine's other users can reach."""

import contextlib
import json
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from dsv.v1 import job_service_pb2 as api

from dsv.client import Client, ServiceError
from tests.support.programs import BIN
from tests.support.service import FAKE_TRAINER

FREE_PORTS = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
TOKENS = """
admin     operator-0123456789ab user=operator
submitter first-0123456789abcd  user=first max_gpus=2 max_priority=5
submitter second-0123456789abc  user=second
worker    worker-0123456789abc
"""
TOKEN_OF = {line.split()[1].split("-")[0]: line.split()[1] for line in TOKENS.split("\n") if line}


@pytest.fixture
def team(start_service, tmp_path):
    """A service with four slots. `team.act_as(name)` changes whose token its client sends."""
    (tmp_path / "tokens").write_text(TOKENS)
    (tmp_path / "worker-token").write_text(TOKEN_OF["worker"])
    worker_flags = ("--token-file", "worker-token", "--cpu-slots", 4)
    service = start_service(1, ("--tokens-file", "tokens", "--log-format", "json"), worker_flags)
    with contextlib.ExitStack() as stack:

        def act_as(name):
            service.client = stack.enter_context(Client(service.address, token=TOKEN_OF[name]))
            return service.client

        service.act_as = act_as
        yield service


def test_only_the_owner_and_an_administrator_control_a_job(team):
    team.act_as("first")
    job_id = team.run("hold=2", checkpoint__every_steps=1)
    assert team.wait_for_step(job_id, 2).owner == "first"

    other = team.act_as("second")
    for verb in (other.cancel, other.pause, other.resume, other.delete):
        with pytest.raises(ServiceError, match="belongs to first; second may only view it"):
            verb(job_id)
    with pytest.raises(ServiceError, match="needs an admin token"):
        other.drain("w0")
    with pytest.raises(ServiceError, match="allowed for second: at most 0"):
        team.run(ranks=4, scheduling__priority=1)
    assert other.get(job_id).state == api.JOB_STATE_RUNNING

    team.act_as("first").pause(job_id)
    assert team.wait_for_state(job_id, "paused").state_reason == "paused by first"
    team.coordinator.kill()
    log = team.coordinator.output
    team.start_coordinator()
    assert team.act_as("operator").cancel(job_id).state_reason == "cancelled by operator"

    team.act_as("second")
    run = team.output(job_id)
    with pytest.raises(ServiceError, match=f"whose job {job_id} belongs to first"):
        team.run(output=run, checkpoint__resume_from=run)
    requests = [line for line in map(json.loads, log.splitlines()) if "action" in line]
    done = [(r["user"], r["action"], r["target"]) for r in requests if r["outcome"] == "done"]
    assert done == [("first", "submit", job_id), ("first", "pause", job_id)]
    assert ("second", "cancel") in [(r["user"], r["action"]) for r in requests]


def test_a_user_cannot_pass_their_limits(team):
    team.act_as("first")
    with pytest.raises(ServiceError, match="needs 3 ranks; allowed for first: at most 2"):
        team.run(ranks=3)
    with pytest.raises(ServiceError, match="priority is 6; allowed for first: at most 5"):
        team.run(scheduling__priority=6)
    elastic = team.run("hold=2", ranks=4, scheduling__min_ranks=1)
    assert len(team.wait_for_step(elastic, 2).placements) == 2
    waiting = team.run(scheduling__priority=5)
    team.wait_for_reason(waiting, "its owner's jobs may hold 2 in all")

    team.act_as("second")
    team.finish(team.run(ranks=2))
    assert team.client.get(waiting).attempt == 0
    team.finish(elastic)
    team.finish(waiting)


@pytest.fixture
def public_folder():
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


def test_the_tokens_and_the_database_are_private(programs, public_folder):
    tokens = public_folder / "tokens"
    tokens.write_text(TOKENS)
    tokens.chmod(0o666)
    flags = ("--state-dir", public_folder, "--tokens-file", tokens, *FREE_PORTS)
    refused = programs.start("dsv-coordinator", *flags)
    assert refused.finish() == 2
    assert f"every user of this machine may write {tokens}" in refused.output

    for _ in ("a new database", "one that others could read"):
        for file in (tokens, *public_folder.glob("coordinator.db*")):
            file.chmod(0o644)
        coordinator, _ = programs.start_daemon("dsv-coordinator", *flags)
        coordinator.kill()
        modes = {stat.S_IMODE(f.stat().st_mode) for f in public_folder.glob("coordinator.db*")}
        assert modes == {0o600}
        assert stat.S_IMODE(tokens.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://dsv:hidden@/dsv?host=/nowhere",
        "postgresql:///dsv?host=/nowhere&password=hidden",
        "host=/nowhere sslpassword=hidden",
    ],
)
def test_a_password_is_taken_from_the_environment_only(programs, url):
    flags = ("--runs-dir", "runs", *FREE_PORTS)
    refused = programs.start("dsv-coordinator", "--database", url, *flags)
    assert refused.finish() == 2
    assert "put the URL in DSV_DATABASE" in refused.output
    started, _ = programs.start_daemon("dsv-coordinator", *flags, DSV_DATABASE=url)
    assert "hidden" not in refused.output + started.output


@pytest.mark.root
def test_without_tokens_the_daemons_deal_only_with_their_own_user(
    start_service, programs, public_folder
):
    stranger = (shutil.which("setpriv"), "--reuid=nobody", "--regid=nogroup", "--clear-groups")
    dsv, coordinator = (
        shutil.copy(BIN / name, public_folder) for name in ("dsv", "dsv-coordinator")
    )
    service = start_service()
    command = [*stranger, dsv, "list", "--coordinator", service.address]
    assert "private to the user" in subprocess.run(command, capture_output=True, text=True).stderr
    assert service.client.get(service.run()).owner == "root"

    shutil.chown(public_folder, "nobody")
    file = public_folder / "address.json"
    flags = ("--state-dir", public_folder, "--address-file", file, *FREE_PORTS)
    programs.start(*stranger, coordinator, *flags).wait_until(file.exists, "it listened")
    flags = ("--coordinator", json.loads(file.read_text())["grpc"], "--http-listen", "127.0.0.1:0")
    worker = programs.start("dsv-worker", "--device", "cpu", "--trainer", FAKE_TRAINER, *flags)
    assert worker.finish() == 1
    assert "another user's program listens" in worker.output
