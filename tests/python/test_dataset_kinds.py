"""Splits, segments, masks, shards and other trainers' dataset files."""

import datetime
import io
import json
import math
import tarfile
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from dsv.datasets.dataset import Hints
from dsv.datasets.layouts import read_dataset
from dsv.errors import UsageError
from dsv.media import Box, Segment
from tests.python.test_layouts import lines, read, table, write
from tests.support.videos import frame_numbers, write_video


def field(source, name, **hints):
    return {s.name: getattr(s, name) for s in read_dataset(source, Hints(**hints)).sources}


def notes(source, **hints):
    return {note["source"]: note["note"] for note in read_dataset(source, Hints(**hints)).notes}


def empty(*names):
    return dict.fromkeys(names, "")


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        (["start_frame", "end_frame"], ["16", "1,200"], Segment("frames", 16, 1200)),
        (["Frame Start", "Frame End"], ["16.0", "32.0"], Segment("frames", 16, 32)),
        (["cut"], ["[16, 32]"], Segment("frames", 16, 32)),
        (["start_time", "end_time"], ["2", "3"], Segment("seconds", 2, 3)),
        (["start (s)", "end (s)"], ["1,5", "2,25"], Segment("seconds", 1.5, 2.25)),
        (["start", "end"], ["1.5", "3"], Segment("seconds", 1.5, 3)),
        (["start", "end"], ["1:02", "00:01:03,500"], Segment("seconds", 62, 63.5)),
        (["start_s", "end_s"], ["1.200,5", "1,300.5"], Segment("seconds", 1200.5, 1300.5)),
        (
            ["start_s", "end_s"],
            ["\uff11\uff0e\uff15", "1\u202f200,5"],
            Segment("seconds", 1.5, 1200.5),
        ),
        (["start_ms", "end_ms"], ["500", "1500"], Segment("seconds", 0.5, 1.5)),
        (["start_sec", "duration"], ["4", "2"], Segment("seconds", 4, 6)),
        (["start_time", "end_time"], ["4", ""], Segment("seconds", 4, math.inf)),
        (["timestamp"], ["['0:00:01.000', '0:00:02.500']"], Segment("seconds", 1, 2.5)),
        (["timestamp", "legend"], ["2024-01-02 10:00", "x"], None),
        (["start_time", "end_time"], ["", ""], None),
    ],
)
def test_a_row_gives_its_times_in_any_spelling(clips, header, cells, expected):
    rows = table(["video", "caption", *header], ["a.mp4", "x", *cells])
    write(clips, {"a.mp4": "", "metadata.csv": rows})
    assert field(clips, "segment") == {"a.mp4": expected}
    assert field(clips, "segment", whole_files=True) == {"a.mp4": None}


def test_times_that_are_ambiguous_or_wrong_are_named(clips):
    write(clips, {"a.mp4": "", "metadata.csv": "video,text,start,end\na.mp4,x,2,9\n"})
    with pytest.raises(UsageError, match=r"frames or seconds.*--time-unit"):
        read(clips)
    assert field(clips, "segment", time_unit="frames") == {"a.mp4": Segment("frames", 2, 9)}
    for start, reason in (
        ("9", "not after its start"),
        ("soon", "'soon'"),
        ("", "is ''"),
        ("1,200", "comma"),
    ):
        write(clips, {"metadata.csv": f"video;text;start_time;end_time\na.mp4;x;{start};3\n"})
        assert reason in read(clips)[1]["a.mp4"]


@pytest.mark.parametrize(
    "cells",
    [
        {"crop": [10, 50, 20, 40]},
        {"crop": "40:20:10:20"},
        {"crop": {"x": 10, "y": 20, "width": 40, "height": 20}},
        {"crop_x": 10, "crop_y": 20, "crop_w": 40, "crop_h": 20},
    ],
)
def test_a_row_gives_its_crop(clips, cells):
    write(clips, {"a.mp4": "", "set.jsonl": lines([{"path": "a.mp4", "cap": "x"} | cells])})
    assert field(clips, "crop") == {"a.mp4": Box(10, 20, 50, 40)}


def listing(name):
    return table(("video", "caption"), (name, "x"))


@pytest.mark.parametrize(
    ("names", "tables"),
    [
        (("train/a.mp4", "validation/b.mp4", "test/c.mp4"), {}),
        (("set/Train/x/a.mp4", "set/VAL/x/b.mp4", "set/Testing/c.mp4"), {}),
        (("train2017/a.mp4", "val2017/b.mp4", "test2017/c.mp4"), {}),
        (
            ("a.mp4", "b.mp4", "c.mp4"),
            {
                "t_train.csv": listing("a.mp4"),
                "t_val.csv": listing("b.mp4"),
                "t_test.csv": listing("c.mp4"),
            },
        ),
        (
            ("a.mp4", "b.mp4", "c.mp4"),
            {"all.csv": "video,text,split\na.mp4,x,Train\nb.mp4,x,valid\nc.mp4,x,test\n"},
        ),
        (
            ("a.mp4", "b.mp4", "c.mp4"),
            {"t.csv": "video,split\na.mp4,Training set\nb.mp4,Held-out\nc.mp4,test_public 2\n"},
        ),
    ],
)
def test_a_datasets_own_splits_hold(clips, names, tables):
    write(clips, empty(*names) | tables)
    assert field(clips, "split") == {names[0]: "train", names[1]: "validation"}
    assert "test split" in read(clips)[1][names[2]]
    assert field(clips, "split", ignore_splits=True) == dict.fromkeys(names)


@pytest.mark.parametrize("label", ["tset", "2", "test-dev", "not test", "trainval"])
@pytest.mark.parametrize("name", ["all.csv", "all.json"])
def test_a_row_of_an_unknown_split_is_reported_and_not_trained_on(clips, name, label):
    rows = {"train": [{"video": "a.mp4", "text": "x"}], label: [{"video": "b.mp4", "text": "y"}]}
    tables = {
        "all.csv": f"video,text,split\na.mp4,x,train\nb.mp4,y,{label}\n",
        "all.json": json.dumps(rows | {"categories": [{"id": 1}]}),
    }
    write(clips, empty("a.mp4", "b.mp4") | {name: tables[name]})
    assert field(clips, "split") == {"a.mp4": "train"}
    assert f"its split is {label!r}; allowed: train, validation, test" in read(clips)[1]["b.mp4"]
    assert field(clips, "split", ignore_splits=True) == {"a.mp4": None, "b.mp4": None}


def test_a_name_that_only_looks_like_a_split_is_trained_on(clips):
    assert field(write(clips, empty("test/a.mp4")), "split") == {"test/a.mp4": None}
    write(clips, empty("test_drive/a.mp4", "train ride/a.mp4"))
    assert field(clips, "split") == {"test_drive/a.mp4": None, "train ride/a.mp4": None}


def test_a_given_validation_split_is_the_only_one(clips, prepare):
    for name in (*(f"train/{letter}.png" for letter in "abcdefghijkl"), "val/z.png"):
        (clips / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(clips / name)
    held_out = [clip["source"] for clip in prepare(clips).clips if clip["split"] == "validation"]
    assert held_out == ["val/z.png"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "validation.json",
            json.dumps({"data": [{"caption": "p", "video_path": v} for v in (None, "a.mp4")]}),
        ),
        ("validation_prompts.csv", "video,prompt\na.mp4,p\n"),
        ("samples.jsonl", lines([{"image": "a.mp4", "prompt": "p"}])),
    ],
)
@pytest.mark.parametrize(
    "captions", [{"a.txt": "x", "b.txt": "y"}, {"clips.csv": "video,text\na.mp4,x\nb.mp4,y\n"}]
)
def test_prompts_to_sample_are_not_the_table(clips, name, content, captions):
    write(clips, empty("a.mp4", "b.mp4") | captions | {name: content})
    assert read(clips) == ({"a.mp4": "x", "b.mp4": "y"}, {})
    assert "prompts for sampling" in notes(clips)[name]


@pytest.mark.parametrize(
    ("companion", "is_mask"),
    [
        ("cat-masklabel.png", True),
        ("cat_mask.png", True),
        ("Cat.MASK.png", True),
        ("masks/cat.png", True),
        ("masks/cat.jpg.png", True),
        ("cat_depth.png", False),
        ("cat-condlabel.png", False),
        ("_controls/cat.depth.jpg", False),
        ("conditioning_images/cat.png", False),
    ],
)
def test_masks_and_control_images_are_not_trained_on(clips, companion, is_mask):
    write(clips, empty("cat.jpg", companion) | {"cat.txt": "a cat"})
    captions, reasons = read(clips)
    assert captions == {"cat.jpg": "a cat"}
    assert f"is the {'mask' if is_mask else 'control image'} of cat.jpg" in reasons[companion]
    mask = field(clips, "mask")["cat.jpg"]
    assert (mask and mask.path) == (str(clips / companion) if is_mask else None)


def test_a_picture_of_a_mask_is_a_picture(clips):
    files = empty("face.jpg", "face_mask.jpg", "gas_mask.jpg", "masks/venice.jpg")
    write(clips, files | {"face.txt": "a face", "face_mask.txt": "a surgical mask"})
    assert field(clips, "mask") == dict.fromkeys(files)


def test_a_mask_may_be_a_column_or_a_folder_of_frames(clips):
    write(clips, empty("t/a.png", "t/m.png") | {"t/metadata.csv": "image,text,mask\na.png,x,m.png"})
    write(clips, empty(*(f"{f}/{n}.png" for f in ("walk", "masks/walk") for n in (1, 2))))
    masks = field(write(clips, {"walk.txt": "x"}), "mask")
    assert {name: mask.path for name, mask in masks.items()} == {
        "t/a.png": str(clips / "t/m.png"),
        "walk": str(clips / "masks/walk"),
    }


DATASET_FILES = {
    "musubi.toml": """
        [general]
        caption_extension = ".tags"
        [[datasets]]
        video_directory = "videos"
        target_frames = [16]
        [[datasets]]
        image_directory = "/workspace/data/stills"
        num_repeats = 3""",
    "diffusion-pipe.toml": r"""
        num_repeats = 3
        [[directory]]
        path = 'D:\data\Videos'
        num_repeats = 1
        [[directory]]
        path = 'stills'""",
    "kohya.toml": """
        [[datasets]]
        [[datasets.subsets]]
        image_dir = "./videos"
        [[datasets.subsets]]
        image_dir = "./stills"
        num_repeats = 3""",
    "ai-toolkit.yaml": """
        config:
          process:
            - datasets:
                - {folder_path: videos, caption_ext: tags}
                - {folder_path: stills, num_repeats: 3}""",
    "simpletuner.json": json.dumps(
        [
            {"id": "v", "dataset_type": "video", "instance_data_dir": "videos"},
            {"id": "s", "instance_data_dir": "stills", "repeats": 2},
            {"id": "r", "instance_data_dir": "rejected", "disabled": True},
        ]
    ),
    "finetrainers.json": json.dumps(
        {"datasets": [{"data_root": "videos"}, {"data_root": "stills", "repeats": 3}]}
    ),
    "concepts.json": json.dumps(
        [
            {"path": name, "enabled": on, "include_subdirectories": False, "balancing": times}
            for name, on, times in (
                ("videos", True, 1.0),
                ("stills", True, 3.0),
                ("rejected", False, 1),
            )
        ]
    ),
}


@pytest.mark.parametrize("name", DATASET_FILES)
def test_another_trainers_dataset_file_says_what_to_read(clips, name):
    write(
        clips, empty("videos/a.mp4", "stills/b.png", "rejected/c.mp4") | {name: DATASET_FILES[name]}
    )
    for suffix in ("txt", "tags"):
        write(clips, {f"videos/a.{suffix}": "x", f"stills/b.{suffix}": "y"})
    for source in (clips, clips / name):
        assert read(source)[0] == {"videos/a.mp4": "x", "stills/b.png": "y"}
        assert field(source, "repeats") == {"videos/a.mp4": 1, "stills/b.png": 3}
    assert list(read(clips)[1]) == ["rejected/c.mp4"]
    assert len(read(clips, sidecars=True)[0]) == 3


def test_a_dataset_file_gives_triggers_and_masks_and_says_what_it_does_not(clips):
    keys = (
        "[[directory]]\npath = 'v'\nmask_path = 'm'\ncaption_prefix = 'ohwx, '\nresolutions = [512]"
    )
    write(clips, empty("v/a.mp4", "v/old/b.mp4", "m/a.png") | {"v/a.txt": "x", "set.toml": keys})
    assert read(clips) == ({"v/a.mp4": "ohwx, x"}, {"v/old/b.mp4": "not listed by set.toml"})
    assert field(clips, "mask")["v/a.mp4"].path == str(clips / "m/a.png")
    assert "not applied: resolutions" in notes(clips)["set.toml"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "[[datasets]]\nvideo_directory = 'gone'",
            "video_directory is 'gone', which does not exist",
        ),
        ('[[datasets]]\nvideo_directory = "C:\\data"', r"not valid TOML.*write \\ in a path as /"),
        ("[[datasets]]\nimage_dir = '.'\nnum_repeats = 1.5", "number of repeats is 1.5"),
        ("[[datasets]]\nimage_dir = '.'\n[[datasets]]\nimage_dir = ''", "without saying where"),
        ("[tool]\nname = 'x'", "names no dataset"),
    ],
)
def test_a_dataset_file_that_cannot_be_used_is_refused(clips, content, message):
    with pytest.raises(UsageError, match=message):
        read(write(clips, {"set.toml": content}) / "set.toml")


@pytest.mark.parametrize(
    ("files", "hints", "expected"),
    [
        ({"walk.txt": "x"}, {}, {"walk": "x"}),
        ({"walk/caption.txt": "x"}, {}, {"walk": "x"}),
        ({"walk.json": '{"caption": "x"}'}, {}, {"walk": "x"}),
        ({"metadata.csv": "video,text\nwalk,x"}, {}, {"walk": "x"}),
        ({}, {"frame_folders": True}, {"walk": ""}),
        ({"walk.txt": "x", "walk/1.txt": "y"}, {}, {"walk/1.png": "y", "walk/2.png": ""}),
        ({}, {}, {"walk/1.png": "", "walk/2.png": ""}),
    ],
)
def test_numbered_images_are_a_video_if_captioned_as_one(clips, files, hints, expected):
    write(clips, empty("walk/1.png", "walk/2.png") | files)
    assert read(clips, **hints) == (expected, {})


def test_uncaptioned_numbered_images_get_a_note(clips):
    write(clips, empty(*(f"walk/{number:04}.jpg" for number in range(9))))
    assert "--frame-folders" in notes(clips)["walk"]


@pytest.mark.parametrize(
    ("files", "hints", "expected"),
    [
        ({"a.caption": "x"}, {}, "x"),
        ({"A.mp4.CAPTION": "x"}, {}, "x"),
        ({"a.json": '{"caption": "x", "fps": 24}'}, {}, "x"),
        ({"a.json": '{"Prompt": ["x", "y"]}'}, {}, "x|y"),
        ({"a.json": '{"caption": "no", "story": "x"}'}, {"caption_column": "story"}, "x"),
        ({"a.json": '{"caption": "no"}', "a.txt": "x"}, {}, "x"),
        ({"a.json": '{"fps": 24}'}, {}, ""),
        ({"a.json": "[12, [3, 4]]"}, {}, ""),
        ({"a.txt": "x", "images.txt": "1 0.5 0.5 a.mp4"}, {}, "x"),
        ({"a.txt": "x\ny\n"}, {}, "x\ny"),
        ({"a.txt": "x\r\n\r\ny\r\n"}, {"caption_lines": True}, "x|y"),
        ({"a.txt": "a café".encode("cp1252")}, {}, "a café"),
        ({"a.txt": "\x1b[32mx\u00a0y\x1b[0m"}, {}, "x y"),
        ({"a.txt": "£5 🔥"}, {}, "£5 🔥"),
        ({"a.txt": "一只猫在跑".encode("gbk")}, {"encoding": "GBK"}, "一只猫在跑"),
        ({"a.txt": "é".encode("latin-1")}, {"encoding": "latin-1"}, "é"),
        ({"t.csv": table(("video", "text"), ("a.mp4", str(["x's", 'y "z"'])))}, {}, 'x\'s|y "z"'),
        ({"t.csv": table(("video", "text"), ("a.mp4", '["x", "\\u00e9"]'))}, {}, "x|é"),
        ({"t.csv": table(("video", "text"), ("a.mp4", "['x'\n 'y']"))}, {}, "x|y"),
        ({"t.csv": table(("video", "text"), ("a.mp4", "[music] x ['y']"))}, {}, "[music] x ['y']"),
        ({"t.csv": "video,text\na.mp4,x\na.mp4,y\n"}, {}, "x|y"),
        ({"t.csv": table(('"video"', '"text"'), ('"a.mp4"', '"x "y""'))}, {}, 'x "y"'),
        ({"t.csv": "video,text\n'a.mp4','x'\n"}, {}, "x"),
        ({"t.csv": table(("video", "text"), ("a.mp4", '"x" or "y"'))}, {}, '"x" or "y"'),
    ],
)
def test_captions_in_any_form(clips, files, hints, expected):
    assert read(write(clips, {"a.mp4": ""} | files), **hints) == ({"a.mp4": expected}, {})


def test_each_caption_is_stored(clips, prepare):
    write_video(clips / "a.mp4", 6)
    (clips / "a.txt").write_text("one\ntwo words\n")
    result = prepare(clips, "--caption-lines")
    assert result.clips[0]["captions"] == ["one", "two words"]
    tensors = result.tensors(result.clips[0])
    assert (len(tensors["text"]), len(tensors["text.1"])) == (2, 3)


def png_bytes():
    Image.new("RGB", (8, 8), "white").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_shard(path, members):
    with tarfile.open(path, "w") as shard:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            shard.addfile(member, io.BytesIO(data))


def test_webdataset_shards_are_read_in_place(clips, prepare, tmp_path):
    video = write_video(tmp_path / "a.mp4", 16).read_bytes()
    write_shard(clips / "train-0.tar", {"0.mp4": video, "0.txt": b"x", "0.mask.png": png_bytes()})
    write_shard(
        clips / "val-0.tar", {"./d/1.left.png": png_bytes(), "./d/1.json": b'{"caption": "y"}'}
    )
    write(clips, {"cut.tar": (clips / "train-0.tar").read_bytes()[:900], "more.zip": "PK"})
    result = prepare(clips)
    assert [(c["source"], c["caption"], c["split"], "masked" in c) for c in result.clips] == [
        ("train-0.tar/0.mp4", "x", "train", True),
        ("val-0.tar/d/1.left.png", "y", "validation", False),
    ]
    assert frame_numbers(result.video("train-0.tar/0.mp4")) == list(range(16))
    assert result.reasons.keys() == {"train-0.tar/0.mask.png", "cut.tar", "more.zip"}
    assert read(clips / "train-0.tar")[0] == {"train-0.tar/0.mp4": "x"}


def test_parquet_tables_name_files_or_hold_them(clips, prepare, tmp_path):
    def save(name, rows):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), clips / name, row_group_size=2)

    write(clips, empty("a.mp4", "b.mp4"))
    save("t.parquet", [{"video": "a.mp4", "text": ["x", "y"]}, {"video": "b.mp4", "text": None}])
    assert read(clips) == ({"a.mp4": "x|y", "b.mp4": ""}, {})

    for path in list(clips.iterdir()):
        path.unlink()
    videos = [write_video(tmp_path / "v.mp4", count).read_bytes() for count in (6, 8, 10, 12)]
    rows = [{"video": {"bytes": data, "path": None}, "text": "x"} for data in videos]
    save("train-00000-of-00002.parquet", rows[:3])
    save("train-00001-of-00002.parquet", rows[3:])
    assert [clip["shape"][1] for clip in prepare(clips).clips] == [6, 8, 10, 12]


def test_a_spreadsheet_with_a_title_and_typed_cells(clips):
    book = openpyxl.Workbook()
    book.active.append(["What this is about"])
    sheet = book.create_sheet("Clips")
    for row in (["My clips"], [], [None, "Video", "Caption", "Start", "End"], []):
        sheet.append(row)
    sheet.append([None, 17, 1984, datetime.time(0, 0, 1, 500_000), datetime.timedelta(seconds=3)])
    book.save(write(clips, empty("17.mp4")) / "captions.xlsx")
    assert read(clips) == ({"17.mp4": "1984"}, {})
    assert field(clips, "segment") == {"17.mp4": Segment("seconds", 1.5, 3)}


def test_a_spreadsheet_past_the_limits_is_refused(clips):
    book = openpyxl.Workbook()
    book.active.append(["video", "caption"])
    book.save(clips / "bomb.xlsx")
    with (
        zipfile.ZipFile(clips / "bomb.xlsx", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("xl/worksheets/sheet2.xml", "w") as part,
    ):
        for _ in range(257):
            part.write(b" " * 2**20)
    book.active["XFD1048576"] = "stray"
    book.save(clips / "far.xlsx")
    del book.active["A1"], book.active["B1"]
    book.save(clips / "lone.xlsx")
    for name in ("bomb.xlsx", "far.xlsx", "lone.xlsx"):
        with pytest.raises(UsageError, match=r"allowed: 20,000,000 cells.* 256 MiB unpacked"):
            read(clips / name)


_LONG_KEY = "a." * 40_000 + "a"
_ALIASES = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("set.toml", f"image_dir = '.'\n{_LONG_KEY} = 1", "allowed: 16"),
        ("set.toml", f"image_dir = '.'\n[[ {_LONG_KEY} ]]", "allowed: 16"),
        ("set.toml", "image_dir = '.'\nx = {" + "'a' . " * 40_000 + "a = 1}", "allowed: 16"),
        ("set.yaml", f"folder_path: .\na0: &a0 {{x: 1}}\n{_ALIASES}", "allowed: 200,000 values"),
    ],
    ids=["key", "table", "inline", "aliases"],
)
def test_a_dataset_file_past_the_limits_is_refused(clips, name, content, limit):
    with pytest.raises(UsageError, match=limit):
        read(write(clips, {name: content}) / name)


@pytest.mark.parametrize(
    "name", ["walk_reference.mp4", "walk-ref.mov", "walk_cond_video.mp4", "references/walk.mp4"]
)
def test_a_reference_video_is_not_trained_on(clips, name):
    captions, reasons = read(write(clips, empty("walk.mp4", name) | {"walk.txt": "a slow walk"}))
    assert captions == {"walk.mp4": "a slow walk"}
    assert "is the control video of walk.mp4" in reasons[name]


@pytest.mark.parametrize(
    ("member", "content"),
    [
        ("000.caption.txt", b"a slow walk"),
        ("000.prompt.txt", b"a slow walk"),
        ("000.txt", b"a slow walk"),
        ("000.caption.json", b'"a slow walk"'),
    ],
)
def test_a_samples_fields_may_have_names_in_a_shard_and_unpacked(clips, member, content):
    members = {"000.video.mp4": b"", member: content, "000.url.txt": b"elsewhere"}
    assert read(write(clips / "loose", members)) == ({"000.video.mp4": "a slow walk"}, {})
    write_shard(clips / "0.tar", members | {"000.mask.png": b""})
    assert read(clips / "0.tar")[0] == {"0.tar/000.video.mp4": "a slow walk"}
    assert field(clips / "0.tar", "mask")["0.tar/000.video.mp4"] is not None


@pytest.mark.parametrize(
    "times",
    [
        {"timestamp": "[['0:00:00.250', '0:00:01.000'], ['0:00:02.000', '0:00:03.500']]"},
        {"timestamps": [[0.25, 1], [2, 3.5]]},
        {"segments": "[(0.25, 1), (2, 3.5)]"},
        {"start": [0.25, 2], "end": [1, 3.5]},
        {"start_time": "[0.25 2.]", "duration": "[0.75 1.5]"},
    ],
)
def test_a_row_may_list_segments_and_a_caption_for_each(clips, times):
    def parts(caption):
        write(clips, {"a.mp4": "", "set.jsonl": lines([{"video": "a", "text": caption} | times])})
        return [(s.segment[1:], s.captions) for s in read_dataset(clips, Hints()).sources]

    assert parts("['a door', 'a dog']") == [((0.25, 1), ("a door",)), ((2, 3.5), ("a dog",))]
    assert parts(["", "a dog"]) == [((0.25, 1), ()), ((2, 3.5), ("a dog",))]
    assert parts("a film") == [((0.25, 1), ("a film",)), ((2, 3.5), ("a film",))]
    assert parts(["a", "b", "c"]) == []
    assert "lists 2 segments but 3 captions" in read(clips)[1]["a.mp4"]
