"""Writes files/RELEASE/, which every later release must open. Run it with that release's build:

    PYTHONPATH=CHECKOUT/build/lib/dsv/python:. DSV_TEST_BIN=CHECKOUT/build/bin \
        python tests/release/write_files.py RELEASE

Commit 1f4b188 wrote the files of 0.2.0, and commit 2679ea7 those of 0.1.0.
"""

import json
import re
import shutil
import signal
import sqlite3
import sys
from contextlib import closing

import torch
from safetensors.torch import save_file

from dsv import SparseAttention, Sparsity
from tests.release.stored import ATTENTION, FILES, GRID, SPARSITY, WRITTEN_IN, attention_inputs
from tests.support.postgres import Postgres, run_client
from tests.support.programs import BIN, Cluster, Programs, read_metrics, wait_until
from tests.support.videos import write_video

COMMON = {"data": "data", "scheduling": {"device": "cpu"}, "checkpoint": {"keep": 1}}
RUN = COMMON | {
    "steps": 8,
    "model": {"blocks": 1, "heads": 2, "head_dim": 16, "ffn_dim": 16},
    "sparsity": {"max_dense_steps": 4, "ramp_steps": 0, "dense_above": 1},
    "parallel": {"ranks": 2},
}
LORA = COMMON | {
    "data": "clips",
    "steps": 6,
    "model": {"pretrained": "base"},
    "lora": {"rank": 2},
    "attention": "dense",
    "optimizer": {"learning_rate": 0.01},
}
# The LoRA's run prepares the videos itself, and keeps more than its job file says.
OPTIONS = {
    "run": (),
    "lora": ("--frames", 4, "--size", "16x16", "--set", "checkpoint={every_steps: 3, keep: 9}"),
}


def write_runs(programs, root):
    (root / "clips").mkdir()
    for index, colour in enumerate(["red", "green", "blue"]):
        pixels = torch.zeros(8, 32, 32, 3, dtype=torch.uint8)
        for frame in range(8):
            pixels[frame, 8:20, 2 * frame : 2 * frame + 12, index] = 255
        write_video(root / f"clips/{colour}.mp4", pixels.numpy())
        (root / f"clips/{colour}.txt").write_text(f"a {colour} square")
    programs.dsv("prepare", "clips", "--out", "data", "--frames", 8, "--size", "32x32")
    for name, job in {"run": RUN, "lora": LORA}.items():
        (root / f"{name}.yaml").write_text(json.dumps(job, indent=2) + "\n")
        programs.dsv("train", f"{name}.yaml", "--out", name, *OPTIONS[name])
        if name == "run":
            programs.dsv("export", "run", "--out", "base")


def write_database(programs, root):
    cluster = Cluster(programs, 1)

    def submit(name, steps):
        return cluster.submit(
            "lora.yaml", "--steps", steps, f"--set=name={name}", "--set=data=data"
        )

    programs.dsv("watch", submit("succeeded", 2))
    paused = submit("paused", 100000)
    wait_until(lambda: cluster.step(paused) > 0, "a step")
    programs.dsv("pause", paused, "--wait")
    cluster.workers[0].signal(signal.SIGTERM)
    cluster.workers[0].finish()
    programs.dsv("cancel", submit("cancelled", 2), "--wait")
    submit("queued", 2)
    jobs = programs.query("list")["jobs"]
    cluster.coordinator.signal(signal.SIGTERM)
    cluster.coordinator.finish()
    return jobs


def write_dump(programs, root):
    """Moves a copy of the coordinator's state into PostgreSQL, and dumps that."""
    copy = shutil.copytree(root / "state", root / "copy")
    with closing(Postgres()) as postgres:
        url = postgres.new_database()
        move = ("--state-dir", copy, "--database", url, "--move-state")
        assert programs.start("dsv-coordinator", *move).finish() == 0
        dump = run_client("pg_dump", url, "--no-owner")
    (root / "state.sql").write_text(re.sub(r"(?m)^(--.*|\\(un)?restrict .*)?\n", "", dump))
    shutil.rmtree(copy)


def write_attention_state(root, release):
    attention = SparseAttention(**ATTENTION, sparsity=Sparsity(**SPARSITY[release]))
    for step in range(4):
        attention(*attention_inputs(step), GRID)
        report = attention.step()
    save_file(attention.state_dict(), root / "attention.safetensors")
    return {"stage": report.stage, "density": report.density}


def main(release):
    files = FILES.with_name(release)
    WRITTEN_IN.mkdir()
    programs = Programs(WRITTEN_IN)
    try:
        write_runs(programs, WRITTEN_IN)
        jobs = write_database(programs, WRITTEN_IN)
        write_dump(programs, WRITTEN_IN)
        attention = write_attention_state(WRITTEN_IN, release)
        for file in list(WRITTEN_IN.rglob("*")):
            if file.suffix == ".db":
                with closing(sqlite3.connect(file)) as database:
                    database.execute("VACUUM")
        shutil.rmtree(files, ignore_errors=True)
        # These name the machine, and nothing reads them back.
        unwanted = shutil.ignore_patterns("*.log", "*address.json", "tensorboard", "*.db-*")
        shutil.copytree(WRITTEN_IN, files, symlinks=True, ignore=unwanted)
        examples = shutil.ignore_patterns("*.py")
        shutil.copytree(BIN.parents[1] / "examples", files / "examples", ignore=examples)

        further = {}
        for name, job in {"run": RUN, "lora": LORA}.items():
            programs.dsv(
                "train", f"{name}.yaml", "--out", name, "--steps", job["steps"] + 3, *OPTIONS[name]
            )
            further[name] = [line["loss"] for line in read_metrics(WRITTEN_IN / name)[-3:]]
        expected = {"jobs": jobs, "attention": attention, "next_losses": further}
        (files / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    finally:
        programs.close()
        shutil.rmtree(WRITTEN_IN)


if __name__ == "__main__":
    main(sys.argv[1])
