"""Distillation from a list of prompts."""

import pytest

from dsv.errors import UsageError
from dsv.prepare.__main__ import main
from tests.support.recipe_runs import run_tool, train
from tests.support.tiny_models import tiny_pipeline
from tests.support.videos import sliding_frames, write_video

DISTILL = {"recipe": "distill", "steps": 1, "lora.rank": 4, "attention": "dense", "seed": 3}
DISTILL |= {"distill.critic_updates": 1, "distill.student_steps": 2}


def prepare(source, model, *flags):
    out = f"{source}-prepared"
    assert main([str(source), "--out", out, "--model", str(model), "--size=96x64", *flags]) == 0
    return {"data": out, "model.pretrained": str(model)}


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "a.txt").write_text("A grey cat.")
    return tmp_path / "a.txt"


@pytest.mark.parametrize(("family", "frames"), [("wan", 9), ("h3", 22), ("ltx_2_3", 17)])
def test_a_prompt_trains_as_a_clip_with_that_caption_does(family, frames, prompts, request):
    model, folder = request.getfixturevalue(family)[0], prompts.parent
    write_video(folder / "a.mp4", sliding_frames(frames), 16 if family == "wan" else 24)
    flags = f"--frames={frames}", "--exact-size"
    from_clip = DISTILL | prepare(folder / "a.mp4", model, *flags) | {"training.image_share": 0}
    (clip,) = train(folder / "clip", from_clip)
    # With the seed 3, LTX-2 would by default start the clip from its first frame.
    (prompt,) = train(folder / "prompt", DISTILL | prepare(prompts, model, *flags))
    assert prompt["metrics"]["critic_loss"] > 0
    assert (prompt["metrics"], prompt["tokens"]) == (clip["metrics"], clip["tokens"])


def test_whatever_needs_clips_refuses_prompts(prompts, wan, ltx_2_3, tmp_path):
    tiny_pipeline("wan-i2v").save_pretrained(from_image := tmp_path / "i2v")
    for model, *flags in ([from_image], [wan[0], "--first-frames"]):
        with pytest.raises(UsageError, match=r"list of prompts, but .* needs clips"):
            prepare(prompts, model, *flags)
    assert not (tmp_path / "a.txt-prepared").exists()

    job = DISTILL | prepare(prompts, wan[0], "--frames=5")
    for keys in (
        {"recipe": "tune"},
        {"recipe": "causal"},
        {"model.pretrained": str(from_image)},
        {"model.pretrained": str(ltx_2_3[0]), "training.image_share": 0.5},
    ):
        with pytest.raises(UsageError, match="holds only prompts, but this job needs clips"):
            train(tmp_path / "refused", job | keys)
    train(tmp_path / "run", job)
    with pytest.raises(UsageError, match="--beside needs a training clip"):
        run_tool("sample", tmp_path / "run", "--beside", "--out", tmp_path / "a.mp4")
