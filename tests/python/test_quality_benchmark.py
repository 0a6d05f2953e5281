"""The quality study's mechanics, at a toy size. It says nothing about quality."""

import json
import sys

import pytest

from benchmarks import paired, quality

MODEL = {"preset": "tiny", "blocks": 1, "heads": 2, "head_dim": 16, "ffn_dim": 32}
SPARSE = {"sparsity.density": 0.5, "sparsity.dense_above": 1}


def test_a_study_pairs_its_runs_and_goes_on_where_it_stopped(
    small_data, tmp_path, monkeypatch, capsys
):
    arguments = [small_data, small_data, "--out", tmp_path, "--device", "cpu", "--threads", 1]
    arguments += ["--model", json.dumps(MODEL), "--set", json.dumps(SPARSE), "--seeds", 0]
    arguments += ["--base-steps", 2, "--tuning-steps", 10, "--kinds", "full"]
    monkeypatch.setattr(sys, "argv", ["quality.py", *map(str, arguments)])
    monkeypatch.setattr(paired, "LEARNING_STEPS", 2)
    quality.main()
    monkeypatch.setattr(quality, "train", None)
    quality.main()

    results = json.loads((tmp_path / "results.json").read_text())
    _, dense, sparse = results["runs"].values()
    assert [step["density"] < 1 for step in sparse] == 2 * [False] + 7 * [True] + [False]
    assert sparse[0]["loss"] == pytest.approx(dense[0]["loss"], rel=1e-5)
    assert 0 < quality.summarise(dense, sparse)["error"] < 1
    for figures in results["paired"]["0"].values():
        assert 0 < figures["prediction_distance"] < 1
        assert 0.5 < figures["gradient_cosine"] < 1.001

    capsys.readouterr()
    arguments = [tmp_path / "models/full-0-dense", small_data, "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["paired.py", *map(str, arguments), "--tail-density", "0.5"])
    monkeypatch.setattr(paired, "LEARNING_STEPS", 12)
    paired.main()
    _, corrected, plain = map(json.loads, capsys.readouterr().out.splitlines())
    assert 0 < corrected["prediction_distance"] != plain["prediction_distance"]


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
