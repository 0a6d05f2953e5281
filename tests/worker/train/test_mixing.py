"""What a job draws from folders that `dsv prepare` wrote. A step's tokens tell its clips apart."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from dsv.errors import UsageError
from dsv.prepare.__main__ import main
from reference.trainer import Attempt, train, write_random_data
from tests.release.stored import stored_files
from tests.support.videos import sliding_frames, write_video

TOKENS_IN_TWO_FRAMES = 16
# No two pairs of these lengths have one sum.
LENGTHS = {"a": [2, 4, 8], "b": [16, 26]}


def prepare(source, *flags):
    out = source.with_name(f"{source.name}-data")
    options = ["--size=16x16", "--frames=32", "--min-frames=2", "--validation=0", *flags]
    assert main([str(source), "--out", str(out), *options]) == 0
    return out


def write_clips(folder, lengths):
    for length in lengths:
        write_video(folder / f"{length}.mp4", sliding_frames(length, 16))
        (folder / f"{length}.txt").write_text(f"{length} frames")
    return folder


def manifest_of(data):
    return json.loads((data / "manifest.json").read_text())


def job_of(steps, **keys):
    return {
        "steps": steps,
        "attention": "ATTENTION_DENSE",
        "model": {"preset": "tiny", "blocks": 1, "patch_size": [2, 4, 4]},
        "training": {"precision": "PRECISION_FP64", "caption_dropout": 0},
    } | keys


def draws(tokens_of_steps):
    lengths = [length for own in LENGTHS.values() for length in own]
    pairs = {(a + b) // 2 * TOKENS_IN_TWO_FRAMES: (a, b) for a in lengths for b in lengths}
    return Counter(length for tokens in tokens_of_steps for length in pairs[tokens])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("mix")
    return [str(prepare(write_clips(root / name, own))) for name, own in LENGTHS.items()]


@pytest.mark.parametrize(
    ("key", "values", "each_of_a", "each_of_b"),
    [("repeats", (1, 3), 4, 12), ("weight", (5, 1), 10, 3)],
)
def test_draws_follow_the_mix_across_a_resume_and_on_any_ranks(
    folders, tmp_path, key, values, each_of_a, each_of_b
):
    datasets = [{"data": data, key: value} for data, value in zip(folders, values, strict=True)]
    job = job_of(18, datasets=datasets, checkpoint={"every_steps": 7})
    job["training"]["batch_size"] = 2
    whole = train(job, tmp_path / "whole")
    expected = dict.fromkeys(LENGTHS["a"], each_of_a) | dict.fromkeys(LENGTHS["b"], each_of_b)
    assert draws(whole.figures("tokens")) == expected

    job["parallel"] = {"data_parallel": 2 if key == "repeats" else 1}
    rest = train(job, tmp_path / "rest", 2, checkpoints=whole.checkpoints()[:1])
    assert draws(whole.figures("tokens")[:7] + rest.figures("tokens")) == expected
    assert rest.figures("loss") == pytest.approx(whole.figures("loss")[7:], rel=1e-9)


def test_a_tables_repeats_and_every_caption_are_drawn(tmp_path):
    clips = write_clips(tmp_path / "clips", [2, 4])
    rows = [
        {"video": "2.mp4", "text": ["x", "y", "z"]},
        {"video": "4.mp4", "text": "x", "repeats": 2},
    ]
    (clips / "metadata.json").write_text(json.dumps(rows))
    data = prepare(clips)
    # A step that draws the last caption is skipped, which shows.
    manifest = manifest_of(data)
    tensors = load_file(data / manifest["clips"][0]["file"])
    save_file(tensors | {"text.2": tensors["text.2"] * np.float16("nan")}, data / "edited")
    manifest["clips"][0]["file"] = "edited"
    (data / "manifest.json").write_text(json.dumps(manifest))
    assert main([str(data), "--reindex"]) == 0
    steps = train(job_of(18, data=str(data)), tmp_path / "run").all("step")
    counts = Counter((int(step["tokens"]), step.get("skipped", False)) for step in steps)
    assert counts == {(16, False): 4, (16, True): 2, (32, False): 12}


def test_resuming_with_other_settings_neither_repeats_nor_skips_a_clip(tmp_path):
    # A clip of 2**n patches sets bit n of its step's tokens.
    data = write_random_data(tmp_path / "data", [(2, 4, 4 * 2**n) for n in range(10)], held_out=0)
    tokens, checkpoints = [], []
    # Each job but the last ends inside a window of steps whose clips are sorted together.
    for steps, batch_size, stop in [(2, 2, 1), (4, 2, 2), (4, 2, 3), (7, 1, 7)]:
        job = job_of(steps, data=str(data), checkpoint={"every_steps": 1})
        job["training"] |= {"batch_size": batch_size, "bucket_steps": 8}
        run = train(job, tmp_path / f"to-{stop}", checkpoints=checkpoints)
        taken = stop - len(tokens)
        tokens += run.figures("tokens")[:taken]
        checkpoints = [run.checkpoints()[taken - 1]]
    assert sum(tokens) == 2**10 - 1


def test_a_mask_weights_the_loss(tmp_path):
    clips = write_clips(tmp_path / "clips", [26])

    def first_loss(name, mask, ranks):
        if mask is not None:
            Image.fromarray(mask).save(clips / "26_mask.png")
        return train(job_of(1, data=str(prepare(clips))), tmp_path / name, ranks).figures("loss")[0]

    corner = np.zeros((16, 16), np.uint8)
    corner[:8, :6] = 255
    whole = first_loss("whole", None, 1)
    inside, outside = first_loss("inside", corner, 2), first_loss("outside", ~corner, 1)
    assert inside + outside == pytest.approx(whole, rel=1e-9)
    assert inside / whole == pytest.approx(48 / 256, abs=0.05)


@pytest.mark.parametrize("edited", [False, True])
def test_a_stopped_job_goes_on_with_its_data_though_that_was_prepared_again(tmp_path, edited):
    clips = write_clips(tmp_path / "clips", [2, 4, 8])
    data = prepare(clips)
    manifest = manifest_of(data)
    if edited:  # It is then read as one of format version 1 is, without the index.
        (data / "manifest.json").write_text(json.dumps(manifest, sort_keys=True))
    job = job_of(60, data=str(data), output=str(tmp_path / "run"))
    unbroken = train(job, tmp_path / "unbroken")
    assert not list(data.glob("holds/*"))
    with Attempt(job, tmp_path / "first") as first:
        first.wait_for_step(1)
        first.send({"stop": {"checkpoint": True}})
        first.finish()
    (checkpoint,) = first.checkpoints()
    state = json.loads((checkpoint / "state.json").read_text())
    assert state["data"]["fingerprint"] == manifest["summary"]["fingerprint"]

    shutil.rmtree(clips)
    prepare(write_clips(clips, [6]), "--allow-drop", "--prune")
    second = train(job, tmp_path / "second", checkpoints=[checkpoint])
    assert second.figures("loss")
    assert first.figures("loss") + second.figures("loss") == unbroken.figures("loss")
    prepare(clips, "--prune")
    assert len(list(data.glob("tensors/*.safetensors"))) == 2


@pytest.mark.parametrize("edited", [False, True])
def test_a_running_job_that_cannot_write_a_hold_keeps_its_data(tmp_path, edited):
    clips = write_clips(tmp_path / "clips", [2, 4])
    data = prepare(clips)
    assert (data / "holds").stat().st_mode & 0o1222 == 0o1000 | (data.stat().st_mode & 0o444) >> 1
    needed = [data / clip["file"] for clip in manifest_of(data)["clips"]]
    if edited:
        (data / "manifest.json").write_text(json.dumps(manifest_of(data), sort_keys=True))
        shutil.rmtree(data / "versions")
    (data / "holds").rmdir()
    (data / "holds").touch()  # Even root cannot write in that.
    with Attempt(job_of(10**6, data=str(data)), tmp_path / "run") as running:
        running.wait_for_step(1)
        shutil.rmtree(clips)
        prepare(write_clips(clips, [6]), "--allow-drop", "--prune")
        assert all(file.exists() for file in needed)
        running.send({"stop": {"checkpoint": False}})
        running.finish()
    assert any("--prune" in warning for warning in running.all("warning"))
    prepare(clips, "--prune")
    assert not any(file.exists() for file in needed)


def test_a_run_whose_data_was_pruned_is_refused_until_that_is_prepared_again(tmp_path):
    clips = write_clips(tmp_path / "clips", [2, 4])
    job = job_of(3, data=str(prepare(clips)), checkpoint={"every_steps": 1})
    unbroken = train(job, tmp_path / "unbroken")
    first = unbroken.checkpoints()[:1]
    (clips / "2.mp4").rename(tmp_path / "2.mp4")
    prepare(clips, "--prune")
    with Attempt(job, tmp_path / "refused", checkpoints=first) as refused:
        assert "has changed since the checkpoint" in refused.wait()["failed"]["message"]
    (tmp_path / "2.mp4").rename(clips / "2.mp4")
    prepare(clips)
    resumed = train(job, tmp_path / "resumed", checkpoints=first)
    assert resumed.figures("loss") == unbroken.figures("loss")[1:]


def test_a_job_of_the_first_release_keeps_its_data_too(tmp_path):
    with stored_files() as root:
        checkpoint = (root / "lora/checkpoint").resolve()
        job = json.loads((checkpoint / "state.json").read_text())["job"] | {"steps": 8}
        before = train(job, tmp_path / "before", checkpoints=[checkpoint])
        assert main([str(root / "clips"), "--out", job["data"], "--size=24x24", "--frames=2"]) == 0
        assert manifest_of(root / "data")["format_version"] == 2
        after = train(job, tmp_path / "after", checkpoints=[checkpoint])
    assert len(after.figures("loss")) == 2
    assert after.figures("loss") == before.figures("loss")


def test_an_index_for_the_first_releases_folder_changes_no_draw(tmp_path):
    with stored_files() as root:
        data = root / "data"
        job, clips = job_of(6, data=str(data)), manifest_of(data)["clips"]
        before = train(job, tmp_path / "before")
        assert main([str(data), "--reindex"]) == 0
        manifest = manifest_of(data)
        assert (manifest["clips"], manifest["bytes"]) == (
            clips,
            (data / "manifest.json").stat().st_size,
        )
        assert (data / f"versions/{manifest['summary']['fingerprint']}.clips").exists()
        assert train(job, tmp_path / "after").figures("loss") == before.figures("loss")

        for key, value, refusal in (
            ("file", "../a", "cannot be indexed"),
            ("captions", ["one", "two"], "stays without an index"),
        ):
            edited = json.dumps(manifest | {"clips": [clips[0] | {key: value}, *clips[1:]]})
            (data / "manifest.json").write_text(edited)
            with pytest.raises(UsageError, match=refusal):
                main([str(data), "--reindex"])
            assert (data / "manifest.json").read_text() == edited


def test_a_manifest_that_was_edited_by_hand_is_obeyed(tmp_path):
    data = prepare(write_clips(tmp_path / "clips", [2, 4]))
    manifest = manifest_of(data)
    del manifest["clips"][0]
    (data / "manifest.json").write_text(json.dumps(manifest, indent=1))
    job = job_of(3, data=str(data), validation={"every_steps": 3})
    run = train(job, tmp_path / "run")
    assert run.figures("tokens") == [32] * 3
    assert any("will not validate" in warning for warning in run.all("warning"))
