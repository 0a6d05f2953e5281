"""`dsv prepare` as a process: exit codes, interruptions, repeated runs and memory."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import dsv
from dsv.encoders.pixel import PixelEncoder
from dsv.errors import UsageError
from dsv.prepare.__main__ import main
from dsv.prepare.folder import PreparedFolder
from tests.support.videos import counting_frames, write_video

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
        (["--size", "8192x8192"], "no more pixels than 4096x4096"),
        (["--part", "3/3"], "K from 0 to N - 1"),
        (["--check"], "needs a prepared folder"),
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
    for index, name in enumerate("abcd"):
        write_video(clips / f"{name}.mp4", counting_frames(16 + index)[index:])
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


def listed_files(result):
    return {result.manifest["empty_text"], *(clip["file"] for clip in result.clips)}


def present_files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")}


def distinct_clips(folder, count):
    for index in range(count):
        write_video(folder / f"{index}.mp4", counting_frames(16 + index)[index:])
        (folder / f"{index}.txt").write_text(f"clip {index}")
    return folder


def test_earlier_tensors_stay_until_pruned_and_longer_if_a_job_holds_them(prepare, clips):
    held = prepare(distinct_clips(clips, 2))
    folder = held.folder
    (folder / "tensors/mine.safetensors").touch()
    hold = folder / f"holds/{held.summary['fingerprint']}-0123"
    hold.write_text("/runs/paused\n")
    loose = prepare(clips, "--size", "16x16")
    newest = prepare(clips, "--size", "32x32")
    assert (newest.summary["reused_sources"], newest.summary["old_files"]) == (0, 4)
    assert newest.video("0.mp4").shape == (3, 16, 32, 32)
    needed = listed_files(newest) | {"tensors/mine.safetensors"}
    assert present_files(folder) == needed | listed_files(held) | listed_files(loose)

    pruned = prepare(clips, "--size", "32x32", "--prune")
    assert present_files(folder) == needed | listed_files(held)
    assert [hold["run"] for hold in pruned.summary["holds"]] == ["/runs/paused"]
    hold.unlink()
    assert prepare(clips, "--size", "32x32", "--prune").summary["pruned_files"] == 2
    assert present_files(folder) == needed
    assert len(list((folder / "versions").iterdir())) == 2


@pytest.mark.parametrize("loss", ["unreachable", "another source"])
def test_dropping_many_files_takes_a_flag(prepare, clips, tmp_path, loss):
    first = prepare(distinct_clips(clips, 4))
    source = clips
    if loss == "unreachable":
        for name in ("1.mp4", "2.mp4", "3.mp4"):
            (clips / name).unlink()
            (clips / name).symlink_to(tmp_path / "unmounted" / name)
    else:
        source = distinct_clips(tmp_path / "other", 1)
    with pytest.raises(UsageError, match=r"3 of the 4 files .* such as 1\.mp4.* --allow-drop"):
        prepare(source)
    assert json.loads((first.folder / "manifest.json").read_text()) == first.manifest
    result = prepare(source, "--allow-drop")
    assert (len(result.clips), result.summary["dropped_sources"]) == (1, 3)
    assert present_files(first.folder) >= listed_files(first)


def test_a_new_caption_or_trigger_decodes_nothing(prepare, clips, monkeypatch):
    first = prepare(distinct_clips(clips, 2))
    (clips / "1.txt").write_text("a photo of [trigger], running")
    monkeypatch.setattr("dsv.prepare.encoding.read_frames", None)
    result = prepare(clips, "--trigger", "ohwx")
    captions = [clip["caption"] for clip in result.clips]
    assert captions == ["ohwx clip 0", "a photo of ohwx, running"]
    assert (
        result.tensors(result.clips[0])["text"] == PixelEncoder().encode_text(captions[0])
    ).all()
    assert (result.video("0.mp4") == first.video("0.mp4")).all()
    assert result.summary["fingerprint"] != first.summary["fingerprint"]


def test_a_fix_in_decoding_reaches_clips_already_prepared(prepare, clips, tmp_path):
    first = prepare(distinct_clips(clips, 1))
    package = shutil.copytree(Path(dsv.__file__).parent, tmp_path / "fixed/dsv")
    video = package / "media/video.py"
    video.write_text(video.read_text().replace("return pixels.astype", "return ~pixels.astype"))
    command = [*PREPARE, clips, "--out", first.folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(package.parent)}, check=True)
    (clip,) = json.loads((first.folder / "manifest.json").read_text())["clips"]
    assert first.tensors(clip)["video"] == pytest.approx(-first.video("0.mp4"), abs=1e-3)


def test_equal_data_has_one_fingerprint_wherever_it_is(prepare, clips, tmp_path):
    first = prepare(distinct_clips(clips, 2)).summary["fingerprint"]
    shutil.rmtree(tmp_path / "data")
    copy = shutil.copytree(clips, tmp_path / "copy", copy_function=shutil.copy)
    assert prepare(copy).summary["fingerprint"] == first


def test_check_tells_whether_anything_has_changed(prepare, clips, capsys):
    check = [str(distinct_clips(clips, 3)), "--out", str(prepare(clips).folder), "--check"]
    assert main(check) == 0
    (clips / "0.txt").write_text("mended")
    (clips / "1.mp4").unlink()
    assert main(check) == 1
    assert "was prepared: 2 files" in capsys.readouterr().out


def test_three_parts_at_once_equal_one_run(prepare, clips, tmp_path, package_environment):
    distinct_clips(clips, 12)
    (clips / "broken.mp4").write_text("not a video")
    whole = prepare(clips, "--frames", "8,16")
    out = tmp_path / "parts"
    command = [*PREPARE, clips, "--out", out, "--frames=8,16", "--json"]

    def start(part):
        options = {"env": package_environment, "stdout": subprocess.PIPE}
        return subprocess.Popen([*command, f"--part={part}/3"], **options)

    first = json.loads(start(1).communicate()[0])
    assert 0 < first["sources"] < 13
    assert not (out / "manifest.json").exists()
    others = [json.loads(process.communicate()[0]) for process in [start(0), start(2)]]
    assert any(summary.get("reused_sources") == 12 for summary in others)

    def contents(folder):
        files = [
            folder / "manifest.json",
            *folder.glob("versions/*"),
            *folder.glob("*/*.safetensors"),
        ]
        return {path.relative_to(folder): path.read_bytes() for path in files}

    assert contents(out) == contents(whole.folder)


def test_a_size_that_memory_cannot_hold_is_refused_at_once(prepare, clips, monkeypatch):
    monkeypatch.setattr("dsv.prepare.options._memory_bytes", lambda: 2**30)
    with pytest.raises(UsageError, match=r"takes 10\.5 GiB to prepare, but the memory is 1\.0 GiB"):
        prepare(many_clips(clips, 1), "--size", "4096x4096")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 130)])
def test_an_interrupted_run_resumes(prepare, clips, tmp_path, package_environment, stop, status):
    many_clips(clips, 3)
    # Long enough that the run is still on it when the signal comes.
    write_video(clips / "z.mp4", 3000)
    flags = ["--jobs", "1", "--size", "16x16"]
    journal = tmp_path / "data/tensors/journal.jsonl"
    command = [*PREPARE, clips, "--out", tmp_path / "data", *flags]
    with subprocess.Popen(command, env=package_environment) as process:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 4:
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(stop)
    assert process.returncode == status
    assert not (tmp_path / "data/manifest.json").exists()
    with journal.open("ab") as file:
        file.write(b'{"format_version": 2, "key": "torn')

    result = prepare(clips, *flags)
    assert result.summary["reused_sources"] == 3
    assert len(result.clips) == 3 + 3000 // 16


def test_a_folder_in_use_or_not_ours_is_refused(prepare, clips, tmp_path):
    many_clips(clips, 1)
    with (
        PreparedFolder(tmp_path / "data").opened(),
        pytest.raises(UsageError, match="another dsv prepare"),
    ):
        prepare(clips)
    for manifest, message in (
        ('{"name": "a web app"}', "another program's"),
        ('{"format": "dsv-prepared", "format_version": 3}', "format version 3"),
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
    assert (len(result.clips), result.reasons) == (2, {})
    assert result.notes.keys() == {"0.mp4", "1.mp4"}
