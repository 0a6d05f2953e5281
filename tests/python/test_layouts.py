"""Finding files and captions. Nothing is decoded here, so the videos are empty files."""

import csv
import io
import json
import os
import random
import unicodedata

import pytest

from dsv.datasets.dataset import Hints
from dsv.datasets.layouts import read_dataset
from dsv.errors import UsageError

A, B = 'A café, at "dusk"; it rains', "Zwei Hunde"


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def table(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def objects(file_key, caption_key, files=("a.mp4", "b.mp4"), captions=(A, B), **more):
    return [{file_key: f, caption_key: c, **more} for f, c in zip(files, captions, strict=True)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def read(source, **hints):
    dataset = read_dataset(source, Hints(**hints))
    captions = {source.name: "|".join(source.captions) for source in dataset.sources}
    return captions, {entry["source"]: entry["reason"] for entry in dataset.skipped}


FLAT = ("a.mp4", "b.mp4")
NESTED = ("videos/a.mp4", "videos/b.mp4")
PLAIN = table(("file_name", "caption"), ("a.mp4", A), ("b.mp4", B))
LAYOUTS = {
    "sidecars": (FLAT, {"a.txt": A, "b.txt": B + "\n"}),
    **{
        f"lists {videos} {prompts}": (NESTED, {videos: "\n".join(NESTED), prompts: f"{A}\n{B}\n"})
        for videos in ("videos.txt", "video.txt")
        for prompts in ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
    },
    "fastvideo merged": (
        NESTED,
        {
            "videos2caption.json": json.dumps(
                objects("path", "cap", captions=([A], B), resolution={"width": 1})
            )
        },
    ),
    "fastvideo merge.txt": (
        NESTED,
        {"merge.txt": "/old/videos,/old/a1.json\n", "a1.json": json.dumps(objects("path", "cap"))},
    ),
    "hugging face csv": (FLAT, {"metadata.csv": PLAIN}),
    "hugging face jsonl": (FLAT, {"metadata.jsonl": lines(objects("file_name", "caption"))}),
    "hugging face json": (FLAT, {"metadata.json": json.dumps(objects("video", "caption"))}),
    "hugging face splits": (
        ("val/a.mp4", "train/a.mp4"),
        {
            "val/metadata.csv": table(("file_name", "caption"), ("a.mp4", A)),
            "train/metadata.csv": table(("file_name", "caption"), ("a.mp4", B)),
        },
    ),
    "diffsynth": (FLAT, {"metadata.csv": PLAIN.replace("file_name,caption", "video,prompt")}),
    "musubi": (
        ("a.mp4", "b.png"),
        {
            "set.jsonl": lines(
                [
                    {"video_path": "/gone/clips/a.mp4", "caption": A},
                    {"image_path": "D:\\gone\\b.png", "caption": B},
                ]
            )
        },
    ),
    "diffusion-pipe": (FLAT, {"captions.json": json.dumps({"a.mp4": [A], "b.mp4": [B]})}),
    "videox-fun": (
        NESTED,
        {"train.json": json.dumps(objects("file_path", "text", NESTED, type="video"))},
    ),
    "open-sora": (
        FLAT,
        {
            "meta.csv": "path,text,num_frames,height,width,aspect_ratio,resolution,fps\n"
            + table(("clips/a.mp4", A, *[1] * 6), ("clips/b.mp4", B, *[1] * 6))
        },
    ),
    "openvid": (
        ("video/a.mp4", "video/b.mp4"),
        {
            "data/train/OpenVid-1M.csv": "video,caption,aesthetic score,motion score,"
            "temporal consistency score,camera motion,frame,fps,seconds\n"
            + table(("a.mp4", A, *[1] * 7), ("b.mp4", B, *[1] * 7))
        },
    ),
    "webvid": (
        ("001_050/17.mp4", "001_050/18.mp4"),
        {
            "results.csv": "videoid,contentUrl,duration,page_dir,name\n"
            + table((17.0, "x", "PT1S", "001_050", A), (18, "y", "PT1S", "001_050", B))
        },
    ),
}


@pytest.mark.parametrize("saved_by", ["unix", "windows"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_captions(clips, layout, saved_by):
    media, files = LAYOUTS[layout]
    if saved_by == "windows":
        files = {
            os.path.join(os.path.dirname(name), os.path.basename(name).upper()): text.replace(
                "\n", "\r\n"
            ).encode("utf-16")
            for name, text in files.items()
        }
    write(clips, dict.fromkeys(media, "") | files)
    assert read(clips) == (dict(zip(media, (A, B), strict=True)), {})


ROWS = (("file_name", "caption"), ("a.mp4", A), ("b.mp4", B))
SAVED = {
    "mark": PLAIN.encode("utf-8-sig"),
    "windows-1252": PLAIN.encode("cp1252"),
    "utf-16": PLAIN.encode("utf-16"),
    "separate accents": unicodedata.normalize("NFD", PLAIN),
    "padded cells": PLAIN.replace("Hunde", "Hunde\0\0\0"),
    "old mac lines": PLAIN.replace("\n", "\r"),
    "doubled returns": PLAIN.replace("\n", "\r\r\n"),
    "semicolons": table(*ROWS, delimiter=";"),
    "tabs": table(*ROWS, delimiter="\t"),
    "separator line": "sep=;\n" + table(*ROWS, delimiter=";"),
    "title": "Video,\nMy clips, exported today, by me\n\n" + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n,\n\n"),
    "empty columns": table(*[("", *row, "", "") for row in ROWS]),
    "header spelling": PLAIN.replace("file_name,caption", " File Name , CAPTION"),
    "file spelling": PLAIN.replace("a.mp4", " .\\A.MP4 "),
    "repeated header": PLAIN.replace("b.mp4", "file_name,caption\nb.mp4"),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(clips, way):
    write(clips, {"a.mp4": "", "b.mp4": "", "metadata.csv": SAVED[way]})
    assert read(clips) == ({"a.mp4": A, "b.mp4": B}, {})


def test_any_caption_survives_any_dialect(clips):
    generator = random.Random(1)
    write(clips, dict.fromkeys(FLAT, ""))
    for _ in range(200):
        captions = ["".join(generator.choices('ab ,;\t|"\n\u2028é猫', k=12)) for _ in FLAT]
        rows = [("video", "prompt"), *zip(FLAT, captions, strict=True)]
        text = table(*rows, delimiter=generator.choice(",;\t|"))
        write(clips, {"metadata.csv": text.encode(generator.choice(["utf-8", "utf-16", "utf-32"]))})
        assert read(clips) == (dict(zip(FLAT, map(str.strip, captions), strict=True)), {})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"metadata.csv": "clip,caption\na.mp4,x"}, "'clip', 'caption'.*--video-column"),
        ({"list.csv": "video,story\na.mp4,x"}, "'video', 'story'.*--caption-column"),
        ({"metadata.csv": "video,text,caption\na.mp4,x,y"}, "'text' and 'caption'"),
        ({"metadata.csv": "video,text,text\na.mp4,x,y"}, "two columns called 'text'"),
        ({"metadata.csv": 'video,text\na.mp4,"x\nb.mp4,y\n'}, "line 2: a quotation mark"),
        ({"metadata.csv": b"video,text\na.mp4,\x81\xff"}, "line 2.*--encoding"),
        ({"metadata.csv": PLAIN.encode("utf-16-le")}, "line 1.*--encoding.*utf-16-le"),
        ({"metadata.csv": ""}, "is empty"),
        ({"metadata.jsonl": '{"video": "a.mp4"}\n{"video":\n,'}, "not valid JSON, in row 2"),
        ({"metadata.json": "[" * 100_000}, "not valid JSON"),
        ({"captions.xlsx": "PK"}, "cannot be read as a table"),
        ({"captions.arrow": "x"}, "save it as CSV"),
        ({"one.csv": PLAIN, "two.csv": PLAIN}, "one.csv and two.csv"),
        ({"videos.txt": "a.mp4\nb.mp4\n", "prompt.txt": "x\n"}, "2 files.*1 captions"),
        ({"merge.txt": "videos,gone.json"}, "FOLDER,EXISTING_JSON"),
    ],
)
def test_what_cannot_be_told_is_refused_with_its_cause(clips, files, message):
    write(clips, dict.fromkeys(FLAT, "") | files)
    with pytest.raises(UsageError, match=message):
        read(clips)
    assert read(clips, sidecars=True) == (dict.fromkeys(FLAT, ""), {})


def test_hints_name_columns_encoding_and_folder(tmp_path):
    text = "Clip,Story,caption\na.mp4,一只猫在跑,no\n".encode("gbk")
    write(tmp_path, {"tables/t.csv": text, "media/part1/a.mp4": ""})
    hints = {"video_column": "clip", "caption_column": "STORY", "encoding": "gbk"}
    found = read(tmp_path / "tables/t.csv", videos=tmp_path / "media", **hints)
    assert found == ({"part1/a.mp4": "一只猫在跑"}, {})


def test_every_dropped_row_and_file_has_its_reason(clips):
    rows = "a.mp4,x\na.mp4,x\ngone.mp4,x\nb.mp4,one, two\n,x\nc.mp4,x\nelse/a.mp4,x\nhttps://h/v,x"
    files = ["a.mp4", "b.mp4", "p/c.mp4", "q/c.mp4"]
    write(clips, dict.fromkeys(files, "") | {"metadata.csv": "video,text\n" + rows})
    captions, reasons = read(clips)
    assert captions == {"a.mp4": "x"}
    expected = {
        "a.mp4": "listed again",
        "gone.mp4": "no such file",
        "b.mp4": "line 5 of metadata.csv has 3 cells",
        "metadata.csv, line 6": "names no file",
        "c.mp4": "could be p/c.mp4 or q/c.mp4",
        "else/a.mp4": "no such file",
        "https://h/v": "URL",
        "p/c.mp4": "not listed",
        "q/c.mp4": "not listed",
    }
    assert reasons.keys() == expected.keys()
    assert all(expected[name] in reason for name, reason in reasons.items()), reasons


@pytest.mark.parametrize(
    ("videos", "prompts", "expected"),
    [
        ("a.mp4\n\nb.mp4\n\n\n", "x\ny", ("x", "y")),
        ("a.mp4\nb.mp4\n", "\ny\n", ("", "y")),
        ("a.mp4\nb.mp4\n", "x\n\n", ("x", "")),
        ('"a.mp4"\nb.mp4', "x\u2028z\ny", ("x\u2028z", "y")),
    ],
)
def test_blank_lines_never_shift_captions(clips, videos, prompts, expected):
    write(clips, dict.fromkeys(FLAT, "") | {"videos.txt": videos, "prompt.txt": prompts})
    assert read(clips) == (dict(zip(FLAT, expected, strict=True)), {})


def test_sidecars_among_other_files(clips):
    decomposed = unicodedata.normalize("NFD", "é.mp4")
    write(
        clips,
        {"video.mp4": "", "video.txt": "v", "prompt.mp4": "", "prompt.txt": "p"}
        | {"Sub/A.MOV": "", "Sub/a.TXT": "a", "b.png": "", "b.png.txt": "b", "bare.mp4": ""}
        | {decomposed: "", "é.txt": "e", "odd.rm": "", "odd.txt": "o"}
        | {"._video.mp4": "", "__MACOSX/x.mp4": "", "scores.csv": "video,score\nb.png,1"}
        | {"info.json": '{"by": "me"}', "run/metrics.jsonl": "", "run/attempts/1/sample.mp4": ""}
        | {"trial/trial.html": "", "trial/dense.mp4": "", "trial/sparse.1.mp4": ""},
    )
    (clips / "Sub/loop").symlink_to(clips)
    captions, reasons = read(clips)
    assert captions == {"video.mp4": "v", "prompt.mp4": "p", "Sub/A.MOV": "a", "b.png": "b"} | {
        "bare.mp4": "",
        decomposed: "e",
    }
    assert list(reasons) == ["odd.rm"]


def test_missing_captions_in_json_are_empty(clips):
    rows = objects("video", "text", ("a.mp4", "b.mp4", "c.mp4"), (None, float("nan"), []))
    write(clips, {"a.mp4": "", "b.mp4": "", "c.mp4": "", "metadata.jsonl": lines(rows)})
    assert read(clips) == ({"a.mp4": "", "b.mp4": "", "c.mp4": ""}, {})


def test_a_table_that_is_passed_over_is_reported(clips):
    write(clips, {"a/a.mp4": "", "a/a.txt": "x", "b/b.mp4": "", "b/list.csv": "video,story\nb,y"})
    (note,) = read_dataset(clips, Hints()).notes
    assert note["source"] == "b/list.csv"
    assert "--caption-column" in note["note"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_captions_read_the_same_in_every_usual_encoding(clips, encoding):
    captions = ["é", "café", "déjà vu", "a woman\u2019s hat", "a 360° turn", "“cat”", "Größe"]
    captions += ["™", "…", "£5 cat", "café ^_^"]
    if encoding != "cp1252":
        captions += [
            "360°",
            "猫",
            "😀😀😀",
            "℃",
            "Кот",
            "½ ± ¼ ™",
            "ñ_é_ü_ß_ø",
            "a ♥♥♥ b ✨✨ (╯°□°)╯",
        ]
    for number, caption in enumerate(captions):
        write(clips, {f"{number}.mp4": "", f"{number}.txt": caption.encode(encoding)})
    assert read(clips) == ({f"{n}.mp4": caption for n, caption in enumerate(captions)}, {})


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("gbk", "一只猫在跑"),
        ("big5", "一隻貓在街上跑"),
        ("cp932", "猫が走る"),
        ("cp949", "고양이가 달린다"),
    ],
)
def test_east_asian_code_pages_are_recognised(clips, encoding, caption):
    write(clips, {"a.mp4": "", "metadata.csv": f"video,text\na.mp4,{caption}".encode(encoding)})
    assert read(clips) == ({"a.mp4": caption}, {})


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1251", "Рыжая кошка бежит по улице"),
        ("cp1253", "γάτα τρέχει μακριά"),
        ("cp1255", "חתול רץ ברחוב"),
        ("cp1256", "قطة تجري في الشارع"),
    ],
)
def test_other_alphabets_code_pages_must_be_named(clips, encoding, caption, rows):
    table = "video,text\n" + "".join(f"{row}.mp4,{caption}\n" for row in range(rows))
    write(clips, {"0.mp4": "", "metadata.csv": table.encode(encoding)})
    with pytest.raises(UsageError, match="--encoding"):
        read(clips)


def test_a_named_encoding_leaves_unicode_files_alone(clips):
    files = {"a.txt": "Кошка бежит".encode("cp1251"), "b.txt": "Кот ™".encode()}
    write(clips, dict.fromkeys(FLAT, "") | files)
    assert read(clips, encoding="cp1251") == ({"a.mp4": "Кошка бежит", "b.mp4": "Кот ™"}, {})


def test_utf_16_without_a_mark_is_read_when_named(clips):
    write(clips, dict.fromkeys(FLAT, "") | {"metadata.csv": PLAIN.encode("utf-16-le")})
    assert read(clips, encoding="utf-16-le") == ({"a.mp4": A, "b.mp4": B}, {})
    write(clips, {"metadata.csv": PLAIN.replace("é", "e").encode("utf-16-le")})
    assert read(clips, encoding="utf-16-le")[0]["b.mp4"] == B


def test_a_cyrillic_word_in_utf_16_is_not_taken_for_ascii(clips):
    write(clips, {"a.mp4": "", "a.txt": "Кошка".encode("utf-16-le")})
    assert read(clips, encoding="utf-16-le") == ({"a.mp4": "Кошка"}, {})
    assert "--encoding" in read(clips)[1]["a.mp4"]


def test_json_as_python_and_people_write_it(clips):
    text = """// "mine
    [{"video": "a.mp4", "text": "NaN,] [\ttwo\nlines", "score": NaN, "id": 1%s},
        {"video": "b.mp4", "text": 1984.0, "loss": -Infinity,},
    ]"""
    write(clips, dict.fromkeys(FLAT, "") | {"metadata.json": text % ("0" * 30)})
    assert read(clips) == ({"a.mp4": "NaN,] [\ttwo\nlines", "b.mp4": "1984"}, {})


def test_a_column_that_does_name_the_files_is_pointed_out(clips):
    rows = table(("index", "video_id", "caption"), ("a", "film", A), ("b", "film", B))
    write(clips, dict.fromkeys(NESTED, "") | {"clips.csv": rows})
    assert "--video-column 'index'" in read(clips)[1]["film"]
    assert read(clips, video_column="index") == (dict(zip(NESTED, (A, B), strict=True)), {})
