"""`dsv train` on raw datasets: mixing them, and editing them between runs."""

import json

import av
from PIL import Image

from tests.support.programs import read_metrics
from tests.support.videos import sliding_frames, write_video

JOB = """
datasets:
  - stills
  - {data: videos, repeats: 2, trigger: ohwx}
epochs: 1
attention: dense
model: {preset: tiny, blocks: 1}
"""


def captions(data):
    return [clip["caption"] for clip in json.loads((data / "manifest.json").read_text())["clips"]]


def test_raw_datasets_are_mixed_and_edits_are_reported_or_taken(programs):
    root = programs.folder
    (root / "stills").mkdir()
    for name in "abc":
        Image.new("RGB", (32, 32)).save(root / f"stills/{name}.png")
    write_video(root / "videos/walk.mp4", sliding_frames(16), 24)
    (root / "videos/walk.txt").write_text("a slow wlak")
    (root / "job.yaml").write_text(JOB)
    command = ("train", "job.yaml", "--out", "run", "--size", "32x32")

    programs.dsv(*command)
    tokens = sorted(line["tokens"] for line in read_metrics(root / "run"))
    assert tokens == [tokens[0]] * 3 + [8 * tokens[0]] * 2
    assert captions(root / "run/data-2") == ["ohwx a slow wlak"]

    programs.dsv("sample", "run", "--out", "a.mp4", "--steps", 1)
    with av.open(str(root / "a.mp4")) as sample:
        assert (sample.streams.video[0].frames, sample.streams.video[0].average_rate) == (16, 24)

    (root / "videos/walk.txt").write_text("a slow walk")
    said = programs.dsv(*command, "--set", "epochs=2").stderr
    assert f"keeps the data that it first prepared from {root / 'videos'}" in said
    assert said.count("keeps the data") == 1
    assert captions(root / "run/data-2") == ["ohwx a slow wlak"]

    programs.dsv(*command, "--set", "epochs=3", "--set", "checkpoint.allow_changed_inputs=true")
    assert captions(root / "run/data-2") == ["ohwx a slow walk"]
    assert len(read_metrics(root / "run")) == 15
    state = json.loads((root / "run/checkpoint/state.json").read_text())
    assert state["data"]["caption"] == "ohwx a slow walk"
