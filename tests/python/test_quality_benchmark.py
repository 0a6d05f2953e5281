"""The quality study's mechanics, at a toy size. It says nothing about quality."""

import json
import subprocess
import sys

import pytest

from benchmarks import quality, quality_report
from tests.support.programs import BIN, ROOT

TOY = {"model.preset": "tiny", "model.blocks": 1, "model.heads": 2, "model.head_dim": 16} | {
    "model.ffn_dim": 32,
    "validation.max_clips": 1,
    "samples.denoising_steps": 2,
    "sparsity.group_size": 32,
    "sparsity.density": 0.5,
    "sparsity.dense_above": 1,
    "sparsity.ramp_steps": 0,
}


def test_a_study_goes_on_where_it_stopped(small_data, tmp_path, monkeypatch):
    arguments = [small_data, "--out", tmp_path, "--device", "cpu", "--set", json.dumps(TOY)]
    arguments += ["--trainer", BIN / "dsv-trainer", "--seeds", 0]
    arguments += ["--dense-steps", 200, "--branch-steps", 4, "--validate-every", 2]
    monkeypatch.setattr(sys, "argv", ["quality.py", *map(str, arguments), "--minutes", "0"])
    with monkeypatch.context() as patch:
        # Lets the trunk start although time is up, so that it is stopped on its way.
        patch.setattr(quality.Study, "_check_time", lambda _: None)
        assert quality.main() == quality.EXIT_UNFINISHED
    command = [sys.executable, ROOT / "benchmarks/quality.py", *map(str, arguments)]
    subprocess.run(command, check=True)

    results = json.loads((tmp_path / "results.json").read_text())
    runs = {name: run["steps"] for name, run in results["seeds"]["0"].items()}
    assert [step["step"] for step in runs["trunk"]] == list(range(1, 201))
    assert {step["density"] for step in runs["trunk"] + runs["dense"]} == {1}
    for name in quality.BRANCHES:
        assert [step["step"] for step in runs[name]] == [201, 202, 203, 204]
        # Another clip or timestep would move the loss by far more than attention does so early.
        assert runs[name][0]["loss"] == pytest.approx(runs["dense"][0]["loss"], rel=0.02)
    assert 0.4 < runs["dsv"][-1]["density"] <= 0.5
    assert runs["own_tokens"][-1]["density"] == pytest.approx(32 / 256, rel=0.1)
    assert len({steps[-1]["validation_loss"] for steps in runs.values()}) >= 6
    assert not results["verdicts"]["0"]["targets"]["density at most 0.125"]

    quality_report.draw_curves(results, tmp_path / "curves.png")
    quality_report.draw_samples(tmp_path / "samples", tmp_path / "samples.png")


@pytest.mark.parametrize(
    ("trained", "message"),
    [(("a.mp4", [8, 24]), "are trained on"), (("a.avi", [0, 16]), "look like copies")],
)
def test_data_that_leaks_is_refused(trained, message):
    def clip(source, frames, split):
        return {"source": source, "source_frames": frames, "split": split}

    sound = [clip("a.mp4", [0, 16], "train"), clip("a.mp4", [16, 32], "validation")]
    quality.check_split(sound)
    with pytest.raises(SystemExit, match=message):
        quality.check_split([*sound, clip(*trained, "train")])
