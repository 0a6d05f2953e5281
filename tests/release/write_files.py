"""Writes files/, which must go on opening. Run it with the release that should write them:

    PYTHONPATH=RELEASE/build/lib/dsv/python:. DSV_TEST_BIN=RELEASE/build/bin \
        python tests/release/write_files.py

Those here were written by commit 2679ea7.
"""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import torch
from safetensors.torch import save_file

from dsv import SparseAttention, Sparsity
from tests.release.stored import ATTENTION, FILES, GRID, SPARSITY, WRITTEN_IN, attention_inputs
from tests.support.programs import Cluster, Programs, read_metrics, wait_until
from tests.support.videos import write_video

COMMON = {"data": "data", "scheduling": {"device": "cpu"}, "checkpoint": {"keep": 1}}
RUN = COMMON | {
    "steps": 8,
    "model": {"blocks": 1, "heads": 2, "head_dim": 32, "ffn_dim": 16},
    "sparsity": {"max_dense_steps": 4, "ramp_steps": 0, "dense_above": 1, "density": 0.5},
    "parallel": {"ranks": 2},
}
LORA = COMMON | {
    "steps": 6,
    "model": {"pretrained": "base"},
    "lora": {"rank": 2},
    "attention": "dense",
    "optimizer": {"learning_rate": 0.01},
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
        programs.dsv("train", f"{name}.yaml", "--out", name)
        if name == "run":
            programs.dsv("export", "run", "--out", "base")


def write_database(programs, root):
    cluster = Cluster(programs, 1)

    def submit(name, steps):
        return cluster.submit("lora.yaml", "--steps", steps, "--set", f"name={name}")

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


def write_attention_state(root):
    attention = SparseAttention(**ATTENTION, sparsity=Sparsity(**SPARSITY))
    for step in range(4):
        attention(*attention_inputs(step), GRID)
        report = attention.step()
    save_file(attention.state_dict(), root / "attention.safetensors")
    return {"stage": report.stage, "density": report.density}


def main():
    WRITTEN_IN.mkdir()
    programs = Programs(WRITTEN_IN)
    try:
        write_runs(programs, WRITTEN_IN)
        jobs = write_database(programs, WRITTEN_IN)
        attention = write_attention_state(WRITTEN_IN)
        for file in list(WRITTEN_IN.rglob("*")):
            if file.suffix == ".db":
                with closing(sqlite3.connect(file)) as database:
                    database.execute("VACUUM")
        shutil.rmtree(FILES, ignore_errors=True)
        # These name the machine, and nothing reads them back.
        unwanted = shutil.ignore_patterns("*.log", "*address.json", "tensorboard", "*.db-*")
        shutil.copytree(WRITTEN_IN, FILES, symlinks=True, ignore=unwanted)

        further = {}
        for name, job in {"run": RUN, "lora": LORA}.items():
            programs.dsv("train", f"{name}.yaml", "--out", name, "--steps", job["steps"] + 3)
            further[name] = [line["loss"] for line in read_metrics(WRITTEN_IN / name)[-3:]]
        expected = {"jobs": jobs, "attention": attention, "next_losses": further}
        (FILES / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    finally:
        programs.close()
        shutil.rmtree(WRITTEN_IN)


if __name__ == "__main__":
    main()
