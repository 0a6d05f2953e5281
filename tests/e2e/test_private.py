"""The clusters that `dsv train` and `dsv up` start admit only their owner."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.programs import BIN
from tests.support.service import http_get

FETCH = 'exec 3<>/dev/tcp/$0; printf "GET $1 HTTP/1.0\r\n\r\n" >&3; cat <&3'


def as_another_user(*command):
    done = subprocess.run(
        ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", *map(str, command)],
        capture_output=True,
        text=True,
        cwd="/",
    )
    return done.stdout + done.stderr


@pytest.mark.root
@pytest.mark.parametrize("command", ["train", "up"])
def test_another_user_is_turned_away(programs, small_job, command):
    if command == "train":
        process = programs.start("dsv", "train", small_job, "--out", "run", "--steps", 100000)
    else:
        ports = ("--listen", "localhost:0", "--http-listen", "127.0.0.1:0")
        process = programs.start("dsv", "up", "--state-dir", "run/cluster", *ports)
    process.wait_for_output("Coordinator")
    addresses = json.loads((programs.folder / "run/cluster/coordinator.json").read_text())
    at = ("--coordinator", addresses["grpc"])
    assert "worker-0" in programs.dsv("workers", *at).stdout
    assert "worker-0" in http_get(f"http://{addresses['http']}/api/cluster")

    with tempfile.TemporaryDirectory() as public:
        Path(public).chmod(0o755)
        dsv, job = (shutil.copy(file, public) for file in (BIN / "dsv", small_job))
        for request in (("list",), ("drain", "worker-0"), ("submit", job)):
            assert "private to the user" in as_another_user(dsv, *request, *at)
    port = addresses["http"].replace(":", "/")
    assert "403 Forbidden" in as_another_user("bash", "-c", FETCH, port, "/api/cluster")
