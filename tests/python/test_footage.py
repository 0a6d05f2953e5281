"""Damage, fields, pauses, cuts and the like: what becomes of the clips, and what is noted."""

import json
import os

import av
import numpy as np
import pytest
from PIL import Image

from dsv.prepare.__main__ import main
from tests.support.videos import counting_frames, frame_numbers, sliding_frames, write_video


def wreck_packet(path, number):
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux())[number])
    start = max(12, len(packet) // 4)
    data = path.read_bytes()
    assert data.count(packet) == 1
    path.write_bytes(data.replace(packet, packet[:start] + bytes(b ^ 0x55 for b in packet[start:])))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"bf": "0", "crf": "10"}),
        ("b-frames.mp4", "libx264", {"bf": "3", "b_strategy": "0", "crf": "10"}),
        ("a.avi", "mpeg4", {"qmax": "2"}),
        ("hevc.mp4", "libx265", {"x265-params": "log-level=none:hash=1:open-gop=0:bframes=0"}),
    ],
)
def test_no_clip_holds_a_damaged_frame(clips, prepare, name, codec, options):
    options = options | {"g": "16", "sc_threshold": "0" if codec == "libx264" else "1000000000"}
    for copy in (name, f"sound-{name}"):
        write_video(clips / copy, sliding_frames(48, 192), codec=codec, codec_options=options)
    wreck_packet(clips / name, 21)
    result = prepare(clips)

    assert result.spans(f"sound-{name}") == [[0, 16], [16, 32], [32, 48]]
    assert not result.kinds(f"sound-{name}")
    assert result.spans(name) == [[0, 16], [32, 48]]
    assert "frames are damaged" in result.notes[name]
    assert np.array_equal(result.video(name, 1), result.video(f"sound-{name}", 2))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("top.ts", "libx264", {"x264opts": "tff=1", "crf": "10"}),
        ("bottom.mp4", "libx264", {"x264opts": "bff=1", "crf": "10"}),
        ("dvd.mpg", "mpeg2video", {"qmax": "2"}),
    ],
)
def test_interlaced_video_is_not_combed(clips, prepare, name, codec, options):
    frames = np.zeros((16, 64, 64, 3), np.uint8)
    for field in range(32):
        rows = (field + name.startswith("top") + 1) % 2
        frames[field // 2, rows::2, : 2 * field] = 255
    options = options | {"flags": "+ildct+ilme"}
    write_video(clips / name, frames, 25, codec=codec, codec_options=options)
    write_video(clips / "progressive.mp4", frames)
    result = prepare(clips)

    def combing(source):
        levels = result.levels(source)
        return abs(levels[:, ::2] - levels[:, 1::2]).mean()

    assert result.spans(name) == [[0, 16]]
    assert combing(name) < 1
    assert combing("progressive.mp4") > 7


@pytest.mark.parametrize(
    ("order", "kind", "note"),
    [
        (np.arange(32), None, ""),
        (np.arange(32) // 2, "repeats", "frames repeat the one before"),
        (np.arange(32) * 4 // 5, "repeats", "5 of 31 frames repeat"),
        (np.minimum(np.arange(32), 12), "still", "stands still for 19 of 31 frames"),
    ],
)
def test_repeated_frames_are_noted(clips, prepare, order, kind, note):
    write_video(clips / "a.mp4", sliding_frames(32)[order])
    result = prepare(clips)
    assert result.kinds("a.mp4") == ({kind} if kind else set())
    assert note in result.notes.get("a.mp4", "")


@pytest.mark.parametrize("flags", [(), ("--fps", 25)])
def test_no_clip_spans_a_pause(clips, prepare, flags):
    frames = sliding_frames(32)
    write_video(clips / "a.mkv", frames, milliseconds=[40 * n + 2000 * (n > 7) for n in range(32)])
    first, *rest = map(Image.fromarray, frames)
    durations = [900 if n in (0, 17) else 40 for n in range(32)]
    first.save(clips / "a.gif", save_all=True, append_images=rest, duration=durations)
    result = prepare(clips, *flags)
    assert result.spans("a.mkv") == [[0, 8], [8, 24]]
    assert result.spans("a.gif") == [[1, 17], [18, 32]]
    assert {clip["fps"] for clip in result.clips} == {25}
    assert "pauses after frame 7" in result.notes["a.mkv"]
    assert "pauses after frames 0, 17" in result.notes["a.gif"]


@pytest.mark.parametrize("second_shot", [255 - sliding_frames(24) // 3, sliding_frames(24, seed=1)])
def test_a_cut_is_noted_or_ends_a_clip(clips, prepare, second_shot):
    write_video(clips / "a.mp4", np.concatenate([sliding_frames(24), second_shot]))
    fade = sliding_frames(48) * np.linspace(1, 0, 48)[:, None, None, None]
    write_video(clips / "fade.mp4", fade.astype(np.uint8))
    result = prepare(clips)
    assert result.notes == {"a.mp4": "cuts to another shot at frame 24"}
    split = prepare(clips, "--split-scenes")
    assert split.spans("a.mp4") == [[0, 16], [24, 40]]
    assert split.spans("fade.mp4") == result.spans("fade.mp4")


def test_frames_left_over_are_noted_past_a_quarter(clips, prepare):
    for count in (20, 31, 47):
        write_video(clips / f"{count}.mp4", sliding_frames(count))
    assert prepare(clips).notes == {
        "31.mp4": "has 31 frames, and 15 of them are in no clip",
        "47.mp4": "has 47 frames, and 15 of them are in no clip",
    }
    assert prepare(clips, "--max-clips", 1).notes == {}


def test_a_video_slower_than_the_rate_is_noted(clips, prepare):
    for rate in (8, 12, 16, 32):
        write_video(clips / f"{rate}.mp4", sliding_frames(32), rate)
    assert prepare(clips, "--fps", 16).notes == {
        f"{rate}.mp4": f"has {rate} frames a second, under --fps 16" for rate in (8, 12)
    }


def test_small_sources_are_noted_or_skipped(clips, prepare):
    write_video(clips / "small.mp4", sliding_frames(16, side=16))
    write_video(clips / "enough.mp4", sliding_frames(16))
    Image.new("RGB", (40, 40)).save(clips / "icon.png")
    notes = prepare(clips).notes
    assert notes == {
        "small.mp4": "is 16x16, and is enlarged to 64x64",
        "icon.png": "is 40x40, and is enlarged to 64x64",
    }
    assert prepare(clips, "--skip-small").reasons.keys() == notes.keys()


def test_a_huge_picture_is_skipped_by_name_unless_it_can_be_read_scaled_down(clips, prepare):
    Image.new("1", (13000, 13000)).save(clips / "huge.png")
    Image.new("L", (8400, 8400), 255).save(clips / "photo.jpg")
    result = prepare(clips)
    assert result.reasons == {"huge.png": "is 13000x13000, more pixels than 8192x8192; shrink it"}
    assert result.video("photo.jpg").min() == 1


def test_git_lfs_pointers_are_named(clips, prepare):
    write_video(clips / "real.mp4", 6)
    write_video(clips / "b.mp4", 6)
    for name in ("a.mp4", "a.png", "0.tar", "b.txt"):
        (clips / name).write_text(
            "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
        )
    reasons = prepare(clips).reasons
    assert reasons.keys() == {"a.mp4", "a.png", "0.tar", "b.mp4"}
    assert all(
        "Git LFS pointer" in reason and "git lfs pull" in reason for reason in reasons.values()
    )


def test_long_captions_are_noted_and_cut(clips, prepare, wan):
    for name, caption in (("long", "word " * 120), ("huge", "word " * 40_000), ("fits", "a cat")):
        Image.new("RGB", (64, 64)).save(clips / f"{name}.png")
        (clips / f"{name}.txt").write_text(caption)
    result = prepare(clips)
    assert result.notes["long.png"].endswith("121 tokens, and the model reads only the first 32")
    assert "199999 characters, and is cut to 8000" in result.notes["huge.png"]
    assert len(result.of("huge.png")[0]["caption"]) == 8000
    assert "fits.png" not in result.notes
    notes = prepare(clips, "--model", wan[0], "--size", "16x16").notes
    assert notes["long.png"].endswith("601 tokens, and the model reads only the first 512")


@pytest.mark.parametrize("name", ["a.mp4", "open-gop.mp4", "a.mkv", "a.ts"])
def test_a_row_gets_its_own_frames_however_far_in_they_are(clips, prepare, name):
    gop = "keyint=10:scenecut=0:b-adapt=0" + ":open-gop=1" * name.startswith("open")
    options = {"qp": "1", "x264opts": gop}
    write_video(clips / name, 84, 25, codec_options=options)
    for rows in (
        [{"start_frame": start, "end_frame": start + 8} for start in (0, 37, 50, 76)],
        [{"start_time": start / 25, "end_time": (start + 8) / 25} for start in (0, 37, 50, 76)],
    ):
        table = [row | {"video": name, "caption": "x"} for row in rows]
        (clips / "shots.json").write_text(json.dumps(table))
        result = prepare(clips, "--frames", 8)
        assert result.spans(name) == [[0, 8], [37, 45], [50, 58], [76, 84]]
        for clip in result.clips:
            numbers = frame_numbers(result.tensors(clip)["video"])
            assert numbers == list(range(*clip["source_frames"]))


def test_rows_cut_and_crop_one_film(clips, prepare):
    frames = np.zeros((32, 96, 64, 3), np.uint8)
    frames[:16, 16:80, :, 0] = frames[16:, 16:80, :, 2] = 200
    write_video(clips / "film.mp4", frames, pixel_format="yuv444p")
    rows = [("red", [0, 16]), ("blue", [16, 32]), ("elsewhere", [900, 1000])]
    table = [{"path": "film.mp4", "cap": c, "cut": cut, "crop": [0, 64, 16, 80]} for c, cut in rows]
    (clips / "shots.json").write_text(json.dumps(table))
    result = prepare(clips)
    assert [(clip["caption"], clip["source_frames"]) for clip in result.clips] == rows[:2]
    assert abs(result.levels("film.mp4", 0) - [200, 0, 0]).max() < 3
    assert abs(result.levels("film.mp4", 1) - [0, 0, 200]).max() < 3
    assert "ends after 32 frames, but its row is from 900" in result.reasons["film.mp4"]


def test_a_source_is_prepared_at_each_size_and_length(clips, prepare):
    write_video(clips / "a.mp4", 16)
    Image.new("RGB", (64, 64)).save(clips / "still.png")
    result = prepare(clips, "--size", "32x32,16x16", "--frames", "8,16", "--validation", 0)
    shapes = sorted((clip["source"], *clip["shape"][1:3]) for clip in result.clips)
    per_size = [("a.mp4", 8), ("a.mp4", 8), ("a.mp4", 16), ("still.png", 1)]
    assert shapes == sorted((*clip, side) for clip in per_size for side in (16, 32))


@pytest.mark.parametrize("moving", [False, True])
def test_a_mask_becomes_a_weight_for_each_cell(clips, prepare, wan, moving):
    write_video(clips / "a.mp4", 9)
    mask = np.zeros((9, 32, 32, 3), np.uint8)
    mask[:, :, :12] = 255
    if moving:
        mask[3:] = 0
        write_video(clips / "masks/a.mkv", mask, codec="ffv1", pixel_format="bgr0")
    else:
        Image.fromarray(mask[0, ..., 0] // 255).save(clips / "a_mask.png")
    result = prepare(clips, "--model", wan[0], "--size", "32x32", "--fps", 30)
    (clip,) = result.clips
    over_time = np.array([1, 0.5, 0] if moving else [1, 1, 1])[:, None, None]
    assert np.array_equal(
        result.tensors(clip)["mask"][0], over_time * [[1, 0.5, 0, 0]] * np.ones((4, 1))
    )
    unmasked = prepare(clips, "--size", "32x32", "--ignore-masks")
    assert "mask" not in unmasked.tensors(unmasked.clips[0])


def test_a_mask_that_does_not_fit_is_named(clips, prepare):
    for name, size in (
        ("a", (64, 64)),
        ("a_mask", (64, 16)),
        ("b", (64, 64)),
        ("b_mask", (32, 32)),
    ):
        Image.new("L", size).save(clips / f"{name}.png")
    result = prepare(clips)
    assert "its mask is 64x16, and does not fit 64x64" in result.reasons["a.png"]
    assert "its mask is all black" in result.notes["b.png"]


def test_a_folder_of_frames_is_one_clip_in_the_order_of_their_numbers(clips, prepare):
    (clips / "walk").mkdir()
    for number, pixels in enumerate(counting_frames(16)):
        Image.fromarray(pixels).save(clips / f"walk/frame_{number + 1}.png")
    (clips / "walk.txt").write_text("a slow walk")
    result = prepare(clips)
    assert [clip["caption"] for clip in result.clips] == ["a slow walk"]
    assert frame_numbers(result.video("walk")) == list(range(16))
    os.unlink(clips / "walk/frame_16.png")
    assert prepare(clips).spans("walk") == [[0, 14]]


@pytest.mark.parametrize(
    ("frames", "flags", "held_out"),
    [([80] * 3, ["--max-clips=2"], 1), ([16] * 4, [], 1), ([64], [], 1), ([16] * 3, [], 0)],
)
def test_a_small_set_holds_a_clip_out_or_says_why_not(
    clips, tmp_path, capsys, frames, flags, held_out
):
    for index, count in enumerate(frames):
        write_video(clips / f"{index}.mp4", counting_frames(count + index)[index:])
    assert main([str(clips), "--out", str(tmp_path / "data"), *flags]) == 0
    said = "Held out 1 clip" if held_out else "will not validate: that needs at least 4 clips"
    assert said in capsys.readouterr().out


def test_no_length_trains_on_what_another_holds_out(clips, prepare):
    write_video(clips / "a.mp4", 80)
    result = prepare(clips, "--frames", "6,32", "--size", "8x8", "--validation", 0.3)
    training = [clip for clip in result.clips if clip["split"] == "train"]
    held_from = min(clip["source_frames"][0] for clip in result.clips if clip not in training)
    assert max(clip["source_frames"][1] for clip in training) <= held_from
    assert {clip["shape"][1] for clip in training} == {6, 32}


def test_the_summary_is_short_with_the_worst_first(clips, tmp_path, capsys):
    for index in range(30):
        Image.new("RGB", (16, 16), (index, 0, 0)).save(clips / f"small {chr(65 + index)}.png")
    (clips / "z.mp4").touch()
    main([str(clips), "--out", str(tmp_path / "data")])
    printed = capsys.readouterr().out
    assert printed.index("z.mp4: the file is empty") < printed.index("Enlarged: 30")
    assert len(printed.splitlines()) < 15
    assert printed.endswith("report.html\n")
