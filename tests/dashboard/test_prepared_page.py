"""The page that `dsv prepare` writes, in a browser."""

import numpy as np
from PIL import Image

from dsv.prepare.__main__ import main
from tests.support.videos import sliding_frames, write_video

MARKUP = '<script>document.title = "run"</script><img src=x> & {{ 7 * 7 }}'
CORNER_AND_WIDTH = """image => {
    const canvas = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
    canvas.drawImage(image, 0, 0);
    return [...canvas.getImageData(3, 3, 1, 1).data.slice(0, 3), image.naturalWidth];
}"""


def open_page(page, source, *flags):
    out = source.parent / "data"
    assert main([str(source), "--out", str(out), *flags]) == 0
    page.goto((out / "report.html").as_uri())


def test_it_shows_each_clip_as_cropped_with_every_finding(page, tmp_path):
    clips = tmp_path / "clips"
    write_video(clips / "<b>walk.mp4", sliding_frames(31))
    (clips / "<b>walk.txt").write_text(MARKUP)
    wide = np.zeros((64, 192, 3), np.uint8)
    wide[:, 64:128, 0] = 255
    Image.fromarray(wide).save(clips / "wide.png")
    for number in range(30):
        (clips / f"empty{number}.mp4").touch()
    open_page(page, clips, "--exact-size")

    walk, still = (page.locator("figure", has_text=name) for name in ("<b>walk.mp4", "wide.png"))
    assert walk.locator(".caption").inner_text() == MARKUP
    assert page.title().startswith("Prepared data")
    assert page.locator("img").count() == page.locator("figure").count() == 2
    assert "15 of them are in no clip" in walk.inner_text()
    assert walk.locator("img").evaluate(CORNER_AND_WIDTH)[3] == 4 * 64
    red, green, _, width = still.locator("img").evaluate(CORNER_AND_WIDTH)
    assert (red > 240, green < 15, width) == (True, True, 64)
    assert "No caption" in still.inner_text()
    assert sorted(page.locator("h3").all_inner_texts()) == [
        "1 clip of 64x64 pixels, 1 frame",
        "1 clip of 64x64 pixels, 16 frames",
    ]

    skipped = page.locator(".findings").first
    skipped.locator("summary").click()
    assert skipped.locator("li:visible").count() == 30


def test_a_large_set_is_sampled_and_keeps_its_odd_ones(page, tmp_path, monkeypatch):
    monkeypatch.setattr("dsv.prepare.page._CLIPS_SHOWN", 4)
    clips = tmp_path / "clips"
    clips.mkdir()
    sizes = {7: (16, 16), 8: (64, 128)}
    for number in range(20):
        Image.new("RGB", sizes.get(number, (64, 64))).save(clips / f"{chr(97 + number)}.png")
    open_page(page, clips)
    shown = [text.split(".")[0] for text in page.locator(".details").all_inner_texts()]
    assert sorted(shown) == ["a", "f", "h", "i", "k", "p"]
    assert "A sample of 6" in page.inner_text("body")
