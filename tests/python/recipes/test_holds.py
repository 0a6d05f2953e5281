"""`dsv prepare --prune` spares the clips that a recipe's run needs."""

import json
import shutil

import pytest

from dsv.prepare.__main__ import main
from dsv.recipes import settings
from dsv.recipes.data import JobData
from tests.support.videos import sliding_frames, write_video


def prepare_one_clip(folder, frames):
    """Replaces the prepared folder's only clip, and prunes the earlier one if it may."""
    write_video(folder / "clips/clip.mp4", sliding_frames(frames, 16))
    (folder / "clips/clip.txt").write_text("a clip")
    flags = ["--size=16x16", "--frames=8", "--min-frames=2", "--prune"]
    assert main([str(folder / "clips"), "--out", str(folder / "data"), *flags]) == 0
    return settings.job_spec({"data": str(folder / "data")})


@pytest.mark.parametrize("edited", [False, True])
def test_a_running_job_that_cannot_write_a_hold_keeps_its_clips(tmp_path, edited):
    spec = prepare_one_clip(tmp_path, 2)
    if edited:
        manifest = tmp_path / "data/manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()), sort_keys=True))
        shutil.rmtree(tmp_path / "data/versions")
    running = JobData(spec, {})
    file, _ = running.folders[0].entry(0)
    prepare_one_clip(tmp_path, 4)
    assert file.exists()
    del running
    prepare_one_clip(tmp_path, 4)
    assert not file.exists()


def test_a_stopped_job_holds_its_clips_in_a_copy_that_lost_its_empty_folders(tmp_path):
    stopped = JobData(prepare_one_clip(tmp_path, 2), {})
    file, _ = stopped.folders[0].entry(0)
    (tmp_path / "data/holds").rmdir()
    stopped.hold(tmp_path / "run", held=True)
    del stopped
    prepare_one_clip(tmp_path, 4)
    assert file.exists()
