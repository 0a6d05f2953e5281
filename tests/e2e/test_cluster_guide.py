"""The commands of docs/guides/run-a-cluster.md, with every machine played by this one."""

import re
import shutil
import socket

from tests.support.programs import BIN, ROOT, read_metrics


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def test_the_guide_ends_with_a_trained_job(programs, demo_videos, tmp_path):
    text = (ROOT / "docs/guides/run-a-cluster.md").read_text()
    text = "\0".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for written, here in {
        "head.example.org": "localhost",
        "=/shared": f"={tmp_path}/shared",
        "0.0.0.0": "127.0.0.1",
        ":7470": f":{free_port()}",
        ":7471": ":0",
        "dsv-worker ": "dsv-worker --device cpu --cpu-slots 2 --http-listen 127.0.0.1:0 ",
        "dsv prepare ": "dsv prepare --frames 8 --size 32x32 ",
        "steps: 500": "steps: 2\nscheduling: {device: cpu}",
    }.items():
        assert written in text
        text = text.replace(written, here)
    names, keys, coordinator, worker, check, submit = text.split("\0")
    shutil.copytree(demo_videos, tmp_path / "shared/clips")
    programs.environment["PATH"] = f"{BIN}:{programs.environment['PATH']}"

    def start(*blocks):
        return programs.start("/bin/bash", "-euc", "".join((names, *blocks)))

    assert start(keys).finish() == 0
    for daemon, file in ((coordinator, "coordinator.json"), (worker, "worker.json")):
        process = start(f"{daemon.rstrip()} --address-file {file}")
        process.wait_until((tmp_path / file).exists, "the daemon was ready")
    user = start(check, submit)
    assert user.finish() == 0, user.output
    assert "succeeded" in user.output
    assert len(read_metrics(tmp_path / "shared/runs/first")) == 2
