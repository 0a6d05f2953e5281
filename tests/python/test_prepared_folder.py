"""A prepared folder that is damaged, full, or prepared again: its clips and splits must stay."""

import json
import resource
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from dsv.errors import UsageError
from dsv.prepare.__main__ import main
from tests.python.test_prepare_runs import distinct_clips, listed_files, present_files
from tests.release.stored import RELEASES
from tests.support.videos import sliding_frames, write_video

DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:80]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "renamed clip": lambda path: path.write_bytes(path.read_bytes().replace(b"-0.", b"-7.", 1)),
    "deleted": lambda path: path.unlink(),
}
EVERY_DAMAGE = pytest.mark.parametrize("damage", DAMAGE)
VERSION_FILES = pytest.mark.parametrize("suffix", ["clips", "json"])


def version_file(result, suffix):
    return result.folder / f"versions/{result.summary['fingerprint']}.{suffix}"


def check(clips, result, flag="--check"):
    return main([str(clips), "--out", str(result.folder), flag])


def zero_tensors(path):
    data = path.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(data[:header].ljust(len(data), b"\0"))


def add_stills(folder, numbers):
    for number in numbers:
        Image.new("RGB", (8, 8), (number, 0, 0)).save(folder / f"{number}.png")
    return folder


def splits(result):
    return {(clip["source"], *clip["source_frames"]): clip["split"] for clip in result.clips}


def held_out(result):
    return {clip["source"] for clip in result.clips if clip["split"] == "validation"}


@EVERY_DAMAGE
@VERSION_FILES
def test_a_damaged_index_is_rebuilt_and_pruning_deletes_nothing(prepare, clips, damage, suffix):
    first = prepare(distinct_clips(clips, 4))
    file = version_file(first, suffix)
    sound = file.read_bytes()
    DAMAGE[damage](file)
    assert check(clips, first) == 1
    assert prepare(clips, "--prune").summary["pruned_files"] == 0
    assert present_files(first.folder) == listed_files(first)
    assert file.read_bytes() == sound
    assert check(clips, first) == 0


@EVERY_DAMAGE
def test_nothing_is_pruned_while_a_held_version_has_a_damaged_index(prepare, clips, damage):
    held = prepare(distinct_clips(clips, 2))
    (held.folder / f"holds/{held.summary['fingerprint']}-0123").write_text("/runs/paused\n")
    prepare(clips, "--size", "16x16")
    DAMAGE[damage](version_file(held, "clips"))
    with pytest.raises(UsageError, match="a job holds that version, so nothing was deleted"):
        prepare(clips, "--size", "16x16", "--prune")
    assert present_files(held.folder) >= listed_files(held)


@pytest.mark.parametrize("damage", [zero_tensors, DAMAGE["zeroed"], DAMAGE["deleted"]])
def test_a_damaged_tensor_file_is_found_and_mended(prepare, clips, damage):
    first = prepare(distinct_clips(clips, 2))
    for name in (first.clips[1]["file"], first.manifest["empty_text"]):
        file = first.folder / name
        sound = file.read_bytes()
        damage(file)
        assert check(clips, first) == 1
        assert prepare(clips).summary["mended_files"] == 1
        assert file.read_bytes() == sound
        damage(file)
        assert check(clips, first, "--mend") == 0
        assert file.read_bytes() == sound


def test_mending_takes_in_no_change(prepare, clips):
    first = prepare(distinct_clips(clips, 2))
    zero_tensors(first.folder / first.clips[0]["file"])
    (clips / "1.txt").write_text("new words")
    assert check(clips, first, "--mend") == 1
    assert first.video("0.mp4").any()
    assert json.loads((first.folder / "manifest.json").read_text()) == first.manifest
    assert present_files(first.folder) == listed_files(first)


def test_pruning_frees_room_before_it_writes(prepare, clips, package_environment):
    prepare(distinct_clips(clips, 2), "--size", "16x16")
    newest = prepare(clips)
    done = subprocess.run(
        [sys.executable, "-B", "-m", "dsv.prepare", clips, "--out", newest.folder, "--prune"],
        env=package_environment,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert b"File too large" in done.stderr
    assert present_files(newest.folder) == listed_files(newest)
    assert check(clips, newest) == 0


def test_clips_that_the_split_leaves_out_are_not_kept(prepare, clips):
    write_video(clips / "a.mp4", 64)
    flags = ("--clip-stride", 4, "--size", "8x8", "--split-by", "time")
    first = prepare(clips, *flags)
    assert (len(first.clips), first.summary["old_files"]) == (10, 0)
    assert present_files(first.folder) == listed_files(first)
    assert prepare(clips, *flags).summary["reused_sources"] == 1

    (clips / "a.txt").write_text("two words")
    assert splits(prepare(clips, *flags)) == splits(first)
    whole = prepare(clips, *flags, "--validation", 0)
    assert [len(whole.tensors(clip)["text"]) for clip in whole.clips] == [3] * 13
    prepare(clips, *flags, "--validation", 0.05)
    assert present_files(first.folder) >= listed_files(whole)


def test_files_keep_their_split_as_others_come_and_go(prepare, clips):
    known = splits(prepare(add_stills(clips, range(10)), "--validation", 0.2))
    for start in range(10, 50, 10):
        now = splits(prepare(add_stills(clips, range(start, start + 10))))
        assert now.items() >= known.items()
        assert list(now.values()).count("validation") == len(now) // 5
        known = now

    away = clips.rename(clips.with_name("away"))
    clips.mkdir()
    last = prepare(add_stills(clips, range(50, 60)), "--allow-drop", "--prune")
    (last.folder / "manifest.json").unlink()
    for path in away.iterdir():
        path.rename(clips / f"renamed-{path.name}")
    back = splits(prepare(clips, "--size", "16x16"))
    assert {(name, *span): back[f"renamed-{name}", *span] for name, *span in known} == known


def test_held_out_endings_stay_when_videos_are_added(prepare, clips):
    flags = ("--frames", 4, "--size", "8x8", "--validation", 0.2)
    known = {}
    for count in (2, 5, 12):  # With ten or more, whole videos are held out.
        for seed in range(count):
            write_video(clips / f"{seed}.mp4", sliding_frames(20, side=16, seed=seed))
        now = splits(prepare(clips, *flags))
        assert now.items() >= known.items()
        assert "validation" in now.values()
        known = now


def test_another_share_splits_again_and_names_what_it_moves(prepare, clips):
    first = prepare(add_stills(clips, range(10)), "--validation", 0.2)
    more = prepare(clips, "--validation", 0.5)
    assert len(held_out(more)) == 5
    moved = {name for name, note in more.notes.items() if "earlier version trains" in note}
    assert held_out(more) == held_out(first) | moved
    assert len(moved) == 3


@pytest.mark.parametrize("by", ["source", "time"])
def test_copies_of_a_video_have_one_split(prepare, clips, by):
    for seed in range(4):
        frames = sliding_frames(16, side=16, seed=seed)
        shutil.copy(write_video(clips / f"{seed}.mp4", frames), clips / f"{seed} copy.mp4")
        write_video(clips / f"{seed}.mkv", frames)
    result = prepare(clips, "--frames", 4, "--size", "8x8", "--validation", 0.3, "--split-by", by)
    by_content = {(name[0], *span, split) for (name, *span), split in splits(result).items()}
    assert len(by_content) == 16
    assert held_out(result)


def test_a_copy_across_a_datasets_own_splits_is_named(prepare, clips):
    for name in ("train", "val"):
        (clips / name).mkdir()
        add_stills(clips / name, [1])
    assert "is a copy of train/1.png" in prepare(clips).notes["val/1.png"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_without_a_history_keeps_the_splits_of_its_manifest(
    prepare, clips, tmp_path, version
):
    flags = ("--frames", 8, "--size", "32x32")
    shutil.copytree(RELEASES["0.1.0"] / "clips", clips, dirs_exist_ok=True)
    if version == 1:
        shutil.copytree(RELEASES["0.1.0"] / "data", tmp_path / "data")
    else:
        prepare(add_stills(clips, range(5)), *flags)
        (tmp_path / "data/tensors/splits.jsonl").unlink()
    stored = json.loads((tmp_path / "data/manifest.json").read_text())["clips"]
    now = prepare(add_stills(clips, range(5, 60)), *flags)
    assert all(now.of(clip["source"])[0]["split"] == clip["split"] for clip in stored)
    assert len(held_out(now)) == 3
