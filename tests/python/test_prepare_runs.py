"""`dsv prepare` as a process: exit codes, interruptions, repeated runs and memory."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from dsv.errors import UsageError
from dsv.prepare.folder import PreparedFolder
from tests.support.videos import write_video

PREPARE = [sys.executable, "-m", "dsv.prepare"]


@pytest.fixture
def run(package_environment):
    def run(*command):
        return subprocess.run(
            list(map(str, command)), env=package_environment, capture_output=True, text=True
        )

    return run


def many_clips(folder, count):
    first = write_video(folder / "0.mp4", 16)
    for index in range(1, count):
        os.link(first, folder / f"{index}.mp4")
    return folder


def test_demo_clips_are_prepared_without_heavy_imports(run, tmp_path):
    assert run(sys.executable, "-m", "dsv.demo_clips", tmp_path / "clips").returncode == 0
    done = run(
        sys.executable, "-Ximporttime", *PREPARE[1:], tmp_path / "clips", "--out", tmp_path / "data"
    )
    assert "Prepared 12 clips from 6 files" in done.stdout
    assert "no caption" not in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "av" in imported
    assert imported.isdisjoint({"torch", "diffusers", "grpc"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--frames", "0"], "--frames: got '0'; allowed: a whole number from 1"),
        (["--fps", "nan"], "--fps: got 'nan'"),
        (["--size", "64"], "allowed: WIDTHxHEIGHT"),
        (["--size", "4x64"], "sides of 8 or more"),
        (["--min-frames", "17"], "at most --frames, 16"),
        (["--encoding", "hex"], "allowed: a text encoding"),
        (["--caption-column", "text"], "has no table"),
    ],
)
def test_a_wrong_call_exits_with_2_and_writes_nothing(run, clips, tmp_path, flags, message):
    done = run(*PREPARE, many_clips(clips, 1), "--out", tmp_path / "data", *flags)
    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "data").exists()


def test_a_run_with_nothing_usable_fails_and_keeps_earlier_data(run, prepare, clips):
    earlier = prepare(many_clips(clips, 1))
    (clips / "0.mp4").unlink()
    (clips / "\x1b[2J.mp4").touch()
    done = run(*PREPARE, clips, "--out", earlier.folder)
    assert done.returncode == 1
    assert "\\x1b[2J.mp4: the file is empty" in done.stdout
    assert json.loads((earlier.folder / "manifest.json").read_text()) == earlier.manifest
    assert earlier.video("0.mp4").shape == (3, 16, 64, 64)


def test_only_what_changed_is_prepared_again(prepare, clips):
    for name in "abcd":
        write_video(clips / f"{name}.mp4", 16)
    first = prepare(clips, "--jobs", 3)
    again = prepare(clips, "--jobs", 1)
    assert (first.summary["reused_sources"], again.summary["reused_sources"]) == (0, 4)
    assert again.manifest == first.manifest

    write_video(clips / "a.mp4", 32)
    (clips / "b.txt").write_text("new words")
    os.truncate(first.folder / first.of("c.mp4")[0]["file"], 100)
    changed = prepare(clips)
    assert changed.summary["reused_sources"] == 1
    assert len(changed.of("a.mp4")) == 2
    assert len(changed.tensors(changed.of("b.mp4")[0])["text"]) == 3
    assert changed.video("c.mp4").shape == (3, 16, 64, 64)


def test_changed_options_replace_every_tensor_and_nothing_else(prepare, clips):
    folder = prepare(many_clips(clips, 2)).folder
    (folder / "tensors/mine.safetensors").touch()
    result = prepare(clips, "--size", "32x32")
    assert result.summary["reused_sources"] == 0
    assert result.video("0.mp4").shape == (3, 16, 32, 32)
    listed = {result.manifest["empty_text"], *(clip["file"] for clip in result.clips)}
    present = {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")}
    assert present == listed | {"tensors/mine.safetensors"}


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_an_interrupted_run_resumes(prepare, clips, tmp_path, package_environment, stop, status):
    many_clips(clips, 3)
    # Long enough that the run is still on it when the signal comes.
    write_video(clips / "z.mp4", 3000)
    flags = ["--jobs", "1", "--size", "16x16"]
    journal = tmp_path / "data/tensors/journal.jsonl"
    command = [*PREPARE, clips, "--out", tmp_path / "data", *flags]
    with subprocess.Popen(command, env=package_environment) as process:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 3:
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(stop)
    assert process.returncode == status
    assert not (tmp_path / "data/manifest.json").exists()
    with journal.open("ab") as file:
        file.write(b'{"format_version": 1, "key": "torn')

    result = prepare(clips, *flags)
    assert result.summary["reused_sources"] == 3
    assert len(result.clips) == 3 + 3000 // 16


def test_a_folder_in_use_or_not_ours_is_refused(prepare, clips, tmp_path):
    many_clips(clips, 1)
    with PreparedFolder(tmp_path / "data"), pytest.raises(UsageError, match="another dsv prepare"):
        prepare(clips)
    for manifest, message in (
        ('{"name": "a web app"}', "another program's"),
        ('{"format": "dsv-prepared", "format_version": 2}', "format version 2"),
    ):
        (tmp_path / "data/manifest.json").write_text(manifest)
        with pytest.raises(UsageError, match=message):
            prepare(clips)
        assert (tmp_path / "data/manifest.json").read_text() == manifest


def test_memory_stays_flat_over_a_thousand_clips(run, tmp_path):
    # Not ru_maxrss, which a child inherits from the test process.
    script = (
        "import re, sys; from dsv.prepare.__main__ import main; main(sys.argv[1:]);"
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    peak_megabytes = {}
    for count in (20, 1000):
        source, out = many_clips(tmp_path / f"clips{count}", count), tmp_path / f"data{count}"
        done = run(sys.executable, "-c", script, source, "--out", out, "--size=32x32", "--jobs=2")
        assert f"Prepared {count} clips" in done.stdout
        peak_megabytes[count] = int(done.stdout.split()[-1]) / 1024
    # Keeping the decoded frames would take 47 MB, and the tensors twice that.
    assert peak_megabytes[1000] - peak_megabytes[20] < 15, peak_megabytes


def test_the_output_may_lie_inside_the_source(prepare, tmp_path):
    folder = prepare(many_clips(tmp_path, 2)).folder
    assert prepare(tmp_path).summary["reused_sources"] == 2
    (folder / "manifest.json").unlink()  # As after an interruption.
    result = prepare(tmp_path)
    assert (len(result.clips), result.reasons, result.notes) == (2, {}, {})
