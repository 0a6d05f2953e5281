"""The commands of docs/guides/tune-a-lora.md, run as written except for their sizes."""

import re
import shlex

from safetensors import safe_open

from tests.support.programs import ROOT, read_metrics
from tests.support.tiny_models import tiny_pipeline
from tests.support.videos import read_video, sliding_frames, write_video

SMALLER = {
    "--steps 2000": "--steps 2 --device cpu --set samples.denoising_steps=1",
    "--steps 3000": "--steps 3 --set samples.every_steps=0",
    "--steps 300": "--steps 1 --device cpu --frames 4 --size 32x32",
    "--frames 49 --size 832x480": "--frames 5 --size 32x32",
}


def test_the_guide_leads_from_clips_to_a_lora_and_a_video(programs, tmp_path):
    guide = (ROOT / "docs/guides/tune-a-lora.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).replace("\\\n", "")
    for written, smaller in SMALLER.items():
        assert script.count(written) == 1
        script = script.replace(written, smaller)
    # A folder comes before the hub's model of the same name.
    tiny_pipeline("wan-t2v").save_pretrained(tmp_path / "Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    for index in range(4):
        write_video(tmp_path / f"clips/{index}.mp4", sliding_frames(10, seed=index), 16)
        (tmp_path / f"clips/{index}.txt").write_text(f"A grey cat, take {index}.")

    printed = ""
    for line in script.splitlines():
        program, *arguments = shlex.split(line)
        assert program == "dsv"
        printed += programs.dsv(*arguments).stdout

    assert re.search(r"^LoRA of rank .*$", guide, re.MULTILINE)[0] in printed
    assert "validation loss" in printed
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3]
    assert (tmp_path / "run/best/checkpoint.json").exists()
    assert len(list(tmp_path.glob("run/attempts/*/samples/*.mp4"))) == 1
    assert len(read_video(tmp_path / "cat.mp4")) == 5
    with safe_open(tmp_path / "cat.safetensors", "pt") as lora:
        assert (lora.metadata()["trigger"], lora.metadata()["step"]) == ("ohwx", "3")
