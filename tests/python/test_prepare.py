"""From videos and images to clips, in pixel space."""

import os
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from dsv.encoders.pixel import PixelEncoder
from reference.clips import REAL_CLIPS, ClipsUnavailableError, real_clips
from tests.support.videos import counting_frames, frame_numbers, sliding_frames, write_video


def marked(width, height, frames=6):
    """Black, with a white top-left quarter."""
    pixels = np.zeros((frames, height, width, 3), np.uint8)
    pixels[:, : height // 2, : width // 2] = 255
    return pixels


def white_corner(video):
    corners = {"top left": (0, 0), "top right": (0, -1), "bottom left": (-1, 0)}
    corners["bottom right"] = (-1, -1)
    (name,) = (name for name, (y, x) in corners.items() if video[0, 0, y, x] > 0)
    return name


def test_the_manifest_describes_its_tensors(clips, prepare):
    write_video(clips / "long.mp4", 40)
    write_video(clips / "bare.mp4", 16)
    (clips / "long.txt").write_text("A grey fade.\n")
    result = prepare(clips)

    manifest = result.manifest
    assert (manifest["format"], manifest["format_version"]) == ("dsv-prepared", 2)
    assert (manifest["space"], manifest["model"], manifest["channels"]) == ("pixel", None, 3)
    assert manifest["missing_captions"] == result.summary["missing_captions"] == 1
    assert [(clip["source"], clip["caption"], clip["source_frames"]) for clip in result.clips] == [
        ("bare.mp4", "", [0, 16]),
        ("long.mp4", "A grey fade.", [0, 16]),
        ("long.mp4", "A grey fade.", [16, 32]),
    ]
    for clip in result.clips:
        tensors = result.tensors(clip)
        assert list(tensors["video"].shape) == clip["shape"] == [3, 16, 64, 64]
        assert frame_numbers(tensors["video"]) == list(range(*clip["source_frames"]))
        assert tensors["text"].shape == (4 if clip["caption"] else 1, manifest["text_dim"])
        assert clip["fps"] == 30
    empty = load_file(result.folder / manifest["empty_text"])["text"]
    assert np.array_equal(empty, result.tensors(result.clips[0])["text"])


def test_the_built_in_text_embedding_is_fixed():
    encode = PixelEncoder().encode_text
    assert np.array_equal(encode("A red BALL!"), encode("a red ball"))
    assert not np.array_equal(encode("dog bites man")[0], encode("man bites dog")[2])
    assert len(encode("word " * 100)) == 32
    assert len(encode("一只猫")) == 4
    # Weights trained on released data would be spoilt by any change.
    assert encode("ball")[0, :6].tolist() == pytest.approx(
        [-1.24, 1.24, 0.68, -0.68, -0.68, -0.68], abs=1e-3
    )


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuvj420p", "yuv444p", "yuv420p10le"])
def test_black_is_minus_one_and_white_is_one(clips, prepare, pixel_format):
    for name, level in (("black.mp4", 0), ("white.mp4", 255)):
        frames = np.full((6, 32, 32, 3), level, np.uint8)
        write_video(clips / name, frames, pixel_format=pixel_format)
    result = prepare(clips)
    assert np.unique(result.video("black.mp4")).tolist() == [-1]
    assert np.unique(result.video("white.mp4")).tolist() == [1]


@pytest.mark.parametrize(
    ("rotation", "mirrored", "corner"),
    [
        (0, False, "top left"),
        (90, False, "bottom left"),
        (-90, False, "top right"),
        (180, False, "bottom right"),
        (0, True, "top right"),
        (180, True, "bottom left"),
        (90, True, "bottom right"),
        (-90, True, "top left"),
    ],
)
def test_phone_footage_comes_out_upright(clips, prepare, rotation, mirrored, corner):
    write_video(clips / "a.mp4", marked(128, 72), rotation=rotation, mirrored=mirrored)
    video = prepare(clips).video("a.mp4")
    assert video.shape[2:] == ((88, 48) if rotation % 180 else (48, 88))
    assert white_corner(video) == corner


def test_buckets_follow_the_displayed_aspect_ratio(clips, prepare):
    write_video(clips / "wide.mp4", marked(128, 72))
    write_video(clips / "tall.mp4", marked(72, 128))
    write_video(clips / "square.mp4", marked(50, 48))
    write_video(clips / "anamorphic.mp4", marked(72, 72), pixel_aspect=Fraction(16, 9))
    shapes = {c["source"]: c["shape"][2:] for c in prepare(clips, "--size", "112x64").clips}
    assert shapes == {"wide.mp4": [64, 112], "anamorphic.mp4": [64, 112]} | {
        "tall.mp4": [112, 64],
        "square.mp4": [88, 88],
    }
    exact = prepare(clips, "--size", "116x64", "--exact-size")
    assert {tuple(clip["shape"][2:]) for clip in exact.clips} == {(64, 112)}
    assert "116x64 becomes 112x64" in exact.stderr


def test_pictures_are_cropped_and_never_squeezed(clips, prepare):
    pixels = np.zeros((6, 32, 96, 3), np.uint8)
    pixels[:, :, 32:64] = 255
    write_video(clips / "a.mp4", pixels)
    assert prepare(clips, "--size", "32x32", "--exact-size").video("a.mp4").min() == 1


def test_stills_and_animations(clips, prepare):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to display.
    Image.fromarray(marked(128, 72)[0]).save(clips / "phone.JPG", exif=exif)
    Image.new("RGBA", (32, 32), (0, 0, 0, 0)).save(clips / "clear.png")
    Image.fromarray(np.full((32, 32), 0x4040, np.uint16)).save(clips / "deep.png")
    first, *rest = map(Image.fromarray, counting_frames(8))
    first.save(clips / "moving.gif", save_all=True, append_images=rest, duration=100)
    result = prepare(clips)

    assert result.video("phone.JPG").shape == (3, 1, 88, 48)
    assert white_corner(result.video("phone.JPG")) == "top right"
    assert result.video("clear.png").min() == 1
    assert result.video("deep.png").mean() == pytest.approx(0x40 / 127.5 - 1, abs=1e-3)
    assert frame_numbers(result.video("moving.gif")) == list(range(8))
    assert result.of("moving.gif")[0]["fps"] == 10


def test_frames_are_counted_by_decoding(clips, prepare):
    uneven = [n * 20 if n < 24 else n * 100 - 1900 for n in range(48)]
    write_video(clips / "variable.mp4", 48, milliseconds=uneven)
    write_video(clips / "no-count.mkv", 48)
    write_video(clips / "live.mkv", 48, options={"live": "1"})
    write_video(clips / "stream.ts", 48)
    write_video(clips / "fragments.mp4", 48, options={"movflags": "frag_keyframe+empty_moov"})
    result = prepare(clips, "--frames", 48, "--min-frames", 48)
    assert len(result.clips) == 5
    for clip in result.clips:
        assert frame_numbers(result.tensors(clip)["video"]) == list(range(48))


def test_retiming_picks_frames_by_their_times(clips, prepare):
    write_video(clips / "fast.mkv", 60, fps=30)
    write_video(clips / "slow.mp4", 8, fps=5)
    write_video(clips / "variable.mp4", 12, milliseconds=[0, 25, 50, 75, *range(100, 900, 100)])
    result = prepare(clips, "--fps", 10, "--frames", 8, "--max-clips", 1)
    assert frame_numbers(result.video("fast.mkv")) == list(range(0, 24, 3))
    assert frame_numbers(result.video("slow.mp4")) == list(range(8))
    assert frame_numbers(result.video("variable.mp4")) == [0, *range(4, 11)]
    assert [clip["fps"] for clip in result.clips] == [10, 5, 10]


@pytest.mark.parametrize(("fps", "source_fps"), [(16, 16.3), (24, 24.024), (60, 61)])
def test_a_source_within_two_percent_of_the_rate_keeps_every_frame(clips, prepare, fps, source_fps):
    for name, rate in (("near.mkv", source_fps), ("faster.mkv", 1.05 * fps)):
        write_video(clips / name, 84, milliseconds=[round(n * 1000 / rate) for n in range(84)])
    first, *rest = map(Image.fromarray, counting_frames(16))
    first.save(clips / "a.webp", save_all=True, append_images=rest, duration=62, lossless=True)
    result = prepare(clips, "--fps", fps, "--frames", 84, "--size", "8x8")
    assert frame_numbers(result.video("near.mkv")) == list(range(84))
    assert frame_numbers(result.video("a.webp")) == list(range(16))
    assert result.video("faster.mkv").shape[1] == 80


def test_black_bars_get_a_note_and_may_be_cropped(clips, prepare):
    picture = np.maximum(sliding_frames(6, side=128), 50)
    boxed, pillared = picture.copy(), picture.copy()
    boxed[:, :28] = boxed[:, -28:] = pillared[:, :, :28] = pillared[:, :, -28:] = 0
    write_video(clips / "boxed.mp4", boxed)
    write_video(clips / "anamorphic.mp4", pillared, pixel_aspect=Fraction(16, 9))
    Image.fromarray(pillared[0]).save(clips / "pillared.png")
    fade = np.sin(np.linspace(0, np.pi, 128))[:, None, None] ** 2
    write_video(clips / "night.mp4", (picture * fade).astype(np.uint8))
    is_disc = np.hypot(*np.mgrid[-64:64, -64:64]) < 40
    Image.fromarray(picture[0] * is_disc[..., None]).save(clips / "moon.png")
    barred = {"boxed.mp4": [48, 88], "anamorphic.mp4": [64, 64], "pillared.png": [88, 48]}

    whole = prepare(clips)
    assert {c["source"] for c in whole.clips if "bars" in whole.kinds(c["source"])} == set(barred)
    cropped = prepare(clips, "--crop-bars")
    for name, shape in barred.items():
        assert cropped.of(name)[0]["shape"][2:] == shape
        assert cropped.levels(name).max(axis=3).min() > 35
    for name in ("night.mp4", "moon.png"):
        assert np.array_equal(cropped.video(name), whole.video(name))


def test_a_clip_that_retiming_shortens_is_told_both_counts(clips, prepare):
    write_video(clips / "good.mp4", 48)
    write_video(clips / "brief.mp4", 20)
    flags = ("--fps", 15, "--frames", 16)
    for message in (
        prepare(clips, *flags, "--min-frames", 16).reasons["brief.mp4"],
        prepare(clips, *flags).notes["brief.mp4"],
    ):
        assert "20 frames at its own rate but 10 at --fps 15" in message
        assert "raise --fps" in message


@pytest.mark.parametrize(("stride", "starts"), [(4, [0, 4, 8, 12]), (12, [0, 12])])
def test_clips_may_overlap_or_leave_gaps(clips, prepare, stride, starts):
    write_video(clips / "a.mp4", 22)
    result = prepare(clips, "--frames", 8, "--clip-stride", stride)
    numbers = [frame_numbers(result.tensors(clip)["video"]) for clip in result.clips]
    assert numbers == [list(range(start, start + 8)) for start in starts]


def test_damaged_files_are_listed_and_the_rest_prepared(clips, prepare):
    noise = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)
    whole = {"cut.mp4": {}, "cut-web.mp4": {"movflags": "faststart"}, "cut.mkv": {}, "cut.avi": {}}
    for name, options in whole.items():
        path = write_video(clips / name, noise, options=options)
        os.truncate(path, path.stat().st_size * 2 // 3)
    Image.fromarray(noise[0]).save(clips / "cut.png")
    os.truncate(clips / "cut.png", 1000)
    (clips / "empty.mp4").touch()
    (clips / "page.mp4").write_text("<html>Not found</html>")
    (clips / "page.jpg").write_text("<html>Not found</html>")
    (clips / "dangling.mp4").symlink_to("nowhere")
    os.mkfifo(clips / "pipe.mp4")
    write_video(clips / "brief.mp4", 3)
    with write_video(clips / "good.mp4", 16).open("ab") as file:
        file.write(b"what a phone appends after the last box")
    result = prepare(clips)

    assert [clip["source"] for clip in result.clips] == ["good.mp4"]
    expected = dict.fromkeys([*whole, "cut.png"], "truncated")
    expected |= {"empty.mp4": "empty", "page.mp4": "decoded", "page.jpg": "decoded"}
    expected |= {"dangling.mp4": "read", "pipe.mp4": "empty", "brief.mp4": "has 3 frames"}
    assert result.reasons.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in result.reasons.items()), result.reasons


def test_any_file_name_is_stored(clips, prepare):
    video = write_video(clips / "a.mp4", 6).read_bytes()
    for name in (b"caf\xe9.mp4", b"100%d: -x\n.mp4", b"n" * 251 + b".mp4"):
        (clips / os.fsdecode(name)).write_bytes(video)
    sources = {clip["source"] for clip in prepare(clips).clips}
    assert sources == {"a.mp4", "caf\\xe9.mp4", "100%d: -x\n.mp4", "n" * 251 + ".mp4"}


def test_a_table_may_have_any_name(clips, prepare):
    write_video(clips / "a.mp4", 6)
    (clips / os.fsdecode(b"caf\xe9.csv")).write_text("video,caption\na.mp4,A grey fade.\n")
    result = prepare(clips)
    assert result.manifest["layout"] == "caf?.csv"
    assert [clip["caption"] for clip in result.clips] == ["A grey fade."]


def test_whole_videos_are_held_out_when_there_are_enough(clips, prepare):
    for index in range(10):
        write_video(clips / f"{index}.mp4", counting_frames(16 + index)[index:])
    result = prepare(clips, "--frames", 8, "--validation", 0.2)
    splits = [[clip["split"] for clip in result.of(f"{index}.mp4")] for index in range(10)]
    assert sorted(splits) == [["train"] * 2] * 8 + [["validation"] * 2] * 2
    assert prepare(clips, "--frames", 8, "--validation", 0).summary["validation_clips"] == 0


@pytest.mark.parametrize("share", [0.1, 0.3, 0.9])
@pytest.mark.parametrize("stride", [2, 8])
def test_no_held_out_frame_is_trained_on(clips, prepare, stride, share):
    write_video(clips / "a.mp4", 80)
    write_video(clips / "b.mp4", 30)
    result = prepare(
        clips, "--frames", 8, "--size", "8x8", "--clip-stride", stride, "--validation", share
    )
    frames = {"train": set(), "validation": set()}
    for clip in result.clips:
        numbers = frame_numbers(result.tensors(clip)["video"])
        frames[clip["split"]] |= {(clip["source"], number) for number in numbers}
    assert frames["validation"]
    assert {source for source, _ in frames["train"]} == {"a.mp4", "b.mp4"}
    assert frames["train"].isdisjoint(frames["validation"])


def test_every_real_clip_is_prepared_in_full(prepare):
    try:
        folder = real_clips()
    except ClipsUnavailableError as error:
        pytest.skip(str(error))
    result = prepare(folder, "--frames", 1000)

    assert result.reasons == {}
    assert len(result.clips) == len(REAL_CLIPS)
    for name, real in REAL_CLIPS.items():
        (clip,) = result.of(name)
        assert result.notes[name].startswith(f"has {real.frames} frames")
        assert clip["caption"] == real.caption
        assert clip["shape"][1] == real.frames // 2 * 2
        assert clip["shape"][3] > clip["shape"][2]
        video = result.video(name).astype(np.float32)
        assert -1 <= video.min() < -0.5 < 0.5 < video.max() <= 1
    # The cockatoo darts at the lens, but only the city has a second shot.
    assert [name for name in REAL_CLIPS if "cut" in result.kinds(name)] == ["cityCC0.mpg"]
    assert result.of("cityCC0.mpg")[0]["fps"] == 25
    # One recording in two containers and codecs.
    first, second = (result.video(f"movie-hello.{kind}")[:, 0] for kind in ("mp4", "avi"))
    assert abs(first - second).mean() < 0.03
