"""Reading and preparing a list of prompts that has no videos."""

import json

import pytest

from dsv.datasets.dataset import Hints
from dsv.datasets.layouts import read_dataset
from dsv.errors import UsageError

# The first three look like a table's header or hold its separators, and the last names a file.
PROMPTS = ["logo, text, neon", "a café, video, 4k", 'a sign; it says "open"', "like cat.gif"]
LINES = "\n".join(PROMPTS) + "\n"
QUOTED = ['"' + prompt.replace('"', '""') + '"' for prompt in PROMPTS]


def numbered(header, separator):
    return header + "".join(f"\n{n}{separator}{cell}" for n, cell in enumerate(QUOTED))


SAVED = {
    "windows.TXT": ("\ufeff" + LINES.replace("\n", " \r\n\r\n")).encode(),
    "mac.txt": LINES.replace("\n", "\r").replace("é", "e\u0301").encode(),
    "utf-16.txt": LINES.encode("utf-16"),
    "twice.txt": (LINES * 2).encode(),
    "excel.txt": numbered("ID\tPrompt", "\t").encode("utf-16"),
    "unquoted.csv": f"\ufeff\nPrompts\n{LINES}".encode(),
    "quoted.csv": "\r\n".join(["caption", *QUOTED]).encode(),
    "semicolons.CSV": numbered("My list\nid; PROMPT ", ";").encode(),
    "pandas.tsv": numbered("\tprompt", "\t").encode(),
    "rows.jsonl": "\r\n\r\n".join(json.dumps({"Prompt": p, "seed": 1}) for p in PROMPTS).encode(),
    "strings.json": json.dumps(PROMPTS).encode(),
    "strings.jsonl": "\n".join(map(json.dumps, PROMPTS)).encode(),
    "nested.json": json.dumps({"prompts": PROMPTS}).encode(),
    "lists.json": json.dumps([{"caption": cell} for cell in (PROMPTS[:2], *PROMPTS[2:])]).encode(),
}


def read(path, content, **hints):
    path.write_bytes(content)
    return list(read_dataset(path, Hints(**hints)).sources)


@pytest.mark.parametrize("name", SAVED)
def test_a_list_is_the_same_however_it_was_saved(name, tmp_path):
    clean = read(tmp_path / "prompts.txt", LINES.encode())
    assert [(source.media, *source.captions) for source in clean] == [(None, p) for p in PROMPTS]
    assert read(tmp_path / name, SAVED[name]) == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("list.csv", "clip,caption\na.mp4,x", "--video-column"),
        ("list.txt", "clip,caption\na.MP4,x", "--video-column"),
        ("list.csv", "video,caption,start,end\na,x,1,2", "--time-unit"),
        ("list.csv", "a cat\na dog", "no column of captions.*--caption-column"),
        ("list.csv", "prompt,caption\nx,y", "choose one with --caption-column"),
        ("list.txt", "\ufeff\r\n \r\n", "holds no prompts"),
    ],
)
def test_a_faulty_list_is_refused_with_its_cause(name, content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name, content.encode())


def test_a_table_of_videos_can_lend_its_captions(tmp_path):
    content = b"video,story,split,repeats\na.mp4,x,train,3\nb.mp4,y,val,1"
    sources = read(tmp_path / "a.csv", content, prompts_only=True, caption_column="story")
    found = [(*source.captions, source.split, source.repeats) for source in sources]
    assert found == [("x", "train", 3), ("y", "validation", 1)]


def test_an_edited_list_keeps_its_encodings_and_its_split(prepare, tmp_path):
    def splits(prepared):
        return {clip["caption"]: clip["split"] for clip in prepared.clips}

    prompts, file = [f"take {number}" for number in range(40)], tmp_path / "prompts.txt"
    file.write_text("\n".join(prompts))
    first = prepare(file)
    assert first.summary["buckets"] == [{"shape": [3, 16, 64, 64], "clips": 40}]
    assert first.summary["validation_clips"] == 2
    assert first.tensors(first.clips[0]).keys() == {"text", "video_shape", "fps"}

    file.write_text("\n".join(["a new one", *reversed(prompts)]))
    second = prepare(file)
    assert second.summary["reused_sources"] == 40
    assert splits(second) == splits(first) | {"a new one": "train"}
    # A job that began with one size must keep its version of the data.
    assert prepare(file, "--size=32x16").summary["fingerprint"] != second.summary["fingerprint"]
