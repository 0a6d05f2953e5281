"""In fp64, a job's results are one rank's under any mesh, node map and layout.

DSV_MESH_SEEDS=N tries N pairs of meshes for each of more kinds of model, on up to eight ranks.
"""

import json
import os
from random import Random

import pytest

from reference.comparison import GRADIENT_IN_MOMENT, assert_close
from reference.diffusers_models import write_data_for
from reference.torch_wan import WanConfig, random_wan
from reference.trainer import Attempt, read_slot, train
from tests.support import meshes
from tests.support.tiny_models import tiny_transformer

SEEDS = int(os.environ.get("DSV_MESH_SEEDS", "0"))
HEADS, BATCH_SIZE, STEPS = 3, 4, 4
# In tokens. The smallest is less than a group, so ranks go without video.
GRIDS = [(3, 5, 7), (2, 7, 9), (3, 5, 7), (1, 3, 3), (2, 3, 5)]
TOLERANCE = 1e-9


def assert_same_end(run, reference):
    for figure in ("loss", "gradient_norm", "density"):
        ours = run.figures(figure)
        assert ours == pytest.approx(reference.figures(figure)[-len(ours) :], rel=TOLERANCE)
    held_out = reference.all("step")[-1]["validation_loss"]
    assert run.all("step")[-1]["validation_loss"] == pytest.approx(held_out, rel=TOLERANCE)
    for slot in ("moment1", "weight"):
        ours, theirs = (read_slot(each.checkpoints()[-1], slot) for each in (run, reference))
        # A softmax cancels the gradients of these, which leaves only rounding.
        for name in [*theirs]:
            if "refiner" in name and name.endswith("to_k.bias"):
                del ours[name], theirs[name]
        assert_close(ours, theirs, TOLERANCE)


QUICK = {("wan-5b", 0): meshes.split_and_sharded, ("hunyuan-i2v", 2): meshes.split_and_replicated}
MORE = [("wan-5b", 3), ("wan-i2v", 0), ("wan-i2v", 3), ("hunyuan-t2v", 0)]


def pairs_of_meshes(kind, lora_rank):
    """One to train on, and one to resume on."""

    def draw(seed, most_ranks, **options):
        limits = {"heads": HEADS, "batch_size": BATCH_SIZE, "splits": (1, 2, 3, 4, 6, 8)}
        random = Random(f"{kind} {lora_rank} {seed}")
        return meshes.random_mesh(random, most_ranks=most_ranks, **limits, **options)

    if not SEEDS:
        return [(draw(0, 4, having=QUICK[kind, lora_rank]), draw(1, 3))]
    return [(draw(2 * seed, 8), draw(2 * seed + 1, 8)) for seed in range(SEEDS)]


@pytest.mark.parametrize(("kind", "lora_rank"), [*QUICK, *MORE] if SEEDS else [*QUICK])
def test_random_meshes_train_and_resume_as_one_rank(make_job, tmp_path, kind, lora_rank):
    model = tiny_transformer(kind, num_attention_heads=HEADS)
    model.save_pretrained(tmp_path / "model")
    side = 2 if kind.startswith("wan") else 1
    shapes = [(frames, side * rows, side * columns) for frames, rows, columns in GRIDS]
    job = make_job(
        steps=STEPS,
        data=str(write_data_for(model, tmp_path / "data", shapes, text_tokens=9, held_out=1)),
        model={"pretrained": str(tmp_path / "model")},
        lora={"rank": lora_rank},
        attention="ATTENTION_DSV",
        sparsity={"max_dense_steps": 1, "ramp_steps": 0, "inference": "INFERENCE_SPARSE"},
        training={"batch_size": BATCH_SIZE, "image_share": 0.5 * (kind == "wan-5b")},
        optimizer=GRADIENT_IN_MOMENT,
        checkpoint={"every_steps": 2},
    )
    reference = train(job, tmp_path / "one")
    assert min(reference.figures("density")) < 0.9

    for seed, (first, second) in enumerate(pairs_of_meshes(kind, lora_rank)):
        run = first.train(job, tmp_path / f"{seed}-first")
        assert_same_end(run, reference)
        resumed = second.train(job, tmp_path / f"{seed}-second", checkpoints=run.checkpoints()[:1])
        assert len(resumed.all("step")) == STEPS - 2
        assert_same_end(resumed, reference)


def test_weights_stay_in_their_node_and_gradients_are_reduced_once(make_job, tmp_path):
    job = make_job(steps=1, training={"batch_size": 3}, optimizer=GRADIENT_IN_MOMENT)
    run = train(job, tmp_path / "nodes", 4, nodes=[0, 0, 1, 1])
    assert_same_end(run, train(job, tmp_path / "one"))
    [started] = run.all("started")
    assert (started["mesh"]["weight_shards"], started["mesh"]["accumulate_blocks"]) == (2, 2)

    # In copies of the weights. Each node gathers them for three forward passes, and one of the two
    # blocks again for the backward passes. It reduces once, and the nodes' sum takes two copies.
    weights = read_slot(run.checkpoints()[0], "weight")
    whole = 8 * sum(each.numel() for each in weights.values())
    block = 8 * sum(
        each.numel()
        for name, each in weights.items()
        if name.startswith("blocks.0.") and (".to_" in name or ".ffn." in name)
    )
    expected = 2 * (3 * (whole + block) + whole) + 2 * whole
    assert run.figures("weight_bytes_sent") == pytest.approx([expected], rel=0.02)
    repeating = train(job | {"parallel": {"accumulate_blocks": 0}}, tmp_path / "repeating", 2)
    expected = 3 * (whole + block) + whole + 2 * 2 * block
    assert repeating.figures("weight_bytes_sent") == pytest.approx([expected], rel=0.02)

    # Each replica writes half of its shard.
    sizes = [path.stat().st_size for path in run.checkpoints()[0].glob("shard-*")]
    assert sizes == pytest.approx([3 * whole / 4] * 4, rel=0.05)


def test_a_split_leaves_fp8_weights_as_they_are_or_is_refused(make_job, pretrained, tmp_path):
    wide = random_wan(WanConfig(1, 8, 32, 512, in_channels=4, text_dim=24, freq_dim=32))
    job = make_job(
        steps=2,
        model={"pretrained": str(wide.save_pretrained(tmp_path / "model"))},
        lora={"rank": 2},
        training={"frozen_weights": "fp8", "stream_blocks": 1},
    )
    split = job | {"parallel": {"tensor_parallel": 2}}
    one, two = train(job, tmp_path / "one"), train(split, tmp_path / "two", 2)
    assert_same_end(two, one)
    states = [json.loads((run.checkpoints()[0] / "state.json").read_text()) for run in (one, two)]
    assert states[0]["experts"] == states[1]["experts"]

    with Attempt(split | {"model": {"pretrained": str(pretrained)}}, tmp_path / "odd", 2) as run:
        assert "into multiples of 128" in run.wait()["failed"]["message"]
