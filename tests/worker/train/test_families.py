"""Every kind of model computes the loss and the gradients that diffusers does."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dsv.trials.diffusers_flow import predict_flow
from reference.comparison import CHECKPOINTING, GRADIENT_IN_MOMENT, assert_close
from reference.diffusers_models import write_data_for
from reference.flow import Samples, shifted
from reference.trainer import Attempt, read_slot, train
from tests.support.tiny_models import tiny_transformer

# diffusers computes its norms and time features in fp32 even in an fp64 model.
TOLERANCE = 1e-4
TEXT_TOKENS = 512  # diffusers takes all before the last 512 for the image's.
OBJECTIVE = {"batch_size": 4, "timestep_shift": 3, "caption_dropout": 0.3}
# In tokens. The last is less than a group, so ranks go without video.
GRIDS = [(3, 5, 7), (3, 5, 7), (3, 5, 7), (1, 3, 3)]


def write_model_and_data(kind, folder, *, held_out=0, **sizes):
    model = tiny_transformer(kind, **sizes)
    model.save_pretrained(folder / "model")
    model.double()  # A key's bias has a gradient that all but cancels.
    side = 2 if kind.startswith("wan") or "patch_size" in sizes else 1
    shapes = [(frames, side * rows, side * columns) for frames, rows, columns in GRIDS]
    text_tokens = TEXT_TOKENS if kind.startswith("wan") else 9
    data = write_data_for(
        model, folder / "data", shapes, text_tokens=text_tokens, held_out=held_out
    )
    return model, {"data": str(data), "model": {"pretrained": str(folder / "model")}}


def loss_of(model, sample, image_share=0):
    video = sample.video.float()
    noisy = torch.lerp(video, sample.noise, sample.sigma)
    clean = video.shape[1] > 1 and sample.first_frame_draw < image_share
    if clean:
        noisy[:, 0] = video[:, 0]
    flow = predict_flow(
        model,
        noisy,
        sample.sigma,
        sample.inputs,
        text_tokens=len(sample.text),
        clean_first_frame=clean,
    )
    return (flow - (sample.noise - video))[:, int(clean) :].square().mean()


def gradients_of(model):
    """Less those that a softmax cancels, which are zero but for rounding."""
    return {
        name: torch.zeros_like(value) if value.grad is None else value.grad
        for name, value in model.named_parameters()
        if not (name.startswith("context_embedder") and name.endswith("to_k.bias"))
    }


@pytest.mark.parametrize(
    ("kind", "ranks", "split", "checkpointing", "sizes"),
    [
        ("wan-i2v", 1, 1, "kept", {}),
        ("wan-flf", 2, 2, "recomputed", {}),
        ("wan-5b", 3, 1, "recomputed", {}),
        ("wan-5b", 1, 1, "kept", {}),
        ("hunyuan-t2v", 1, 1, "kept", {"patch_size": 2}),
        ("hunyuan-i2v", 3, 3, "offloaded", {"num_attention_heads": 3}),
    ],
)
def test_loss_and_every_gradient(make_job, tmp_path, kind, ranks, split, checkpointing, sizes):
    model, keys = write_model_and_data(kind, tmp_path, **sizes)
    share = 0.5 if kind == "wan-5b" else 0
    training = (
        OBJECTIVE | CHECKPOINTING[checkpointing] | {"micro_batch_size": 3, "image_share": share}
    )
    job = make_job(steps=1, training=training, optimizer=GRADIENT_IN_MOMENT, **keys)
    run = train(job | {"parallel": {"tensor_parallel": split}}, tmp_path / "run", ranks)

    samples = Samples(tmp_path / "data", seed=7, **OBJECTIVE).of_step(1)
    if share:
        videos = [sample for sample in samples if sample.video.shape[1] > 1]
        assert len({sample.first_frame_draw < share for sample in videos}) == 2
    loss = sum(loss_of(model, sample, share) for sample in samples) / len(samples)
    loss.backward()
    assert run.figures("loss") == pytest.approx([loss.item()], rel=1e-5)
    ours, theirs = read_slot(run.checkpoints()[0], "moment1"), gradients_of(model)
    assert ours.keys() == dict(model.named_parameters()).keys()
    assert_close({name: ours[name] for name in theirs}, theirs, TOLERANCE)
    assert int(run.all("started")[0]["parameters"]) == model.num_parameters()


def test_joint_attention_goes_sparse_alike_on_any_ranks(make_job, tmp_path):
    _, keys = write_model_and_data("hunyuan-i2v", tmp_path)
    training = OBJECTIVE | {"micro_batch_size": 2}
    sparsity = {"inference": "INFERENCE_SPARSE", "density": 0.7}
    job = make_job(steps=5, attention="ATTENTION_DSV", training=training, sparsity=sparsity, **keys)
    one, two = (train(job, tmp_path / str(ranks), ranks) for ranks in (1, 2))
    assert one.figures("density")[-1] < 0.95
    assert two.figures("loss") == pytest.approx(one.figures("loss"), rel=1e-9)


BOUNDARY, SHIFT = 0.7, 3


@pytest.fixture(scope="module")
def experts(make_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    high, keys = write_model_and_data("wan-a14b-i2v", folder, held_out=1)
    low = tiny_transformer("wan-a14b-i2v", seed=1)
    low.save_pretrained(folder / "low")
    low.double()
    keys["model"] |= {"pretrained_low_noise": str(folder / "low"), "expert_boundary": BOUNDARY}
    training = {"batch_size": 2, "timestep_shift": SHIFT}
    samples = Samples(folder / "data", seed=7, **training)
    return {"high": high, "low": low}, make_job(training=training, **keys), samples


def moved_into(expert, sample):
    border = shifted(BOUNDARY, 1 / SHIFT)
    least, most = (border, 1) if expert == "high" else (0, border)
    sample.sigma = shifted(least + (most - least) * shifted(sample.sigma, 1 / SHIFT), SHIFT)
    return sample


def test_each_step_trains_the_expert_of_its_noise(experts, tmp_path):
    models, job, samples = experts
    still = GRADIENT_IN_MOMENT | {"learning_rate": 1e-300}
    run = train(job | {"optimizer": still}, tmp_path / "run", ranks=2)

    for step, metrics in enumerate(run.all("step"), 1):
        first, second = samples.of_step(step)
        name = "high" if first.sigma >= BOUNDARY else "low"
        models[name].zero_grad()
        loss = (loss_of(models[name], first) + loss_of(models[name], moved_into(name, second))) / 2
        loss.backward()
        assert (metrics["expert"], metrics["loss"]) == (name, pytest.approx(loss.item(), rel=1e-5))
    for name, model in models.items():
        assert_close(
            read_slot(run.checkpoints()[0], f"{name}.moment1"), gradients_of(model), TOLERANCE
        )
    held_out = [
        loss_of(models["high" if sample.sigma >= BOUNDARY else "low"], sample).item()
        for sample in samples.of_validation()
    ]
    assert run.all("step")[-1]["validation_loss"] == pytest.approx(sum(held_out) / 4, rel=1e-5)


def test_one_expert_alone_sees_only_its_own_noise(experts, tmp_path):
    models, job, samples = experts
    job = job | {"steps": 1, "model": job["model"] | {"experts": "low"}}
    run = train(job, tmp_path / "run")
    losses = [loss_of(models["low"], moved_into("low", each)).item() for each in samples.of_step(1)]
    assert run.figures("loss") == pytest.approx([sum(losses) / 2], rel=1e-5)
    assert not read_slot(run.checkpoints()[0], "high.weight")


def test_experts_keep_their_own_sparsity_and_layout_across_a_resume(experts, tmp_path):
    _, job, _ = experts
    job = job | {"steps": 30, "attention": "ATTENTION_DSV", "lora": {"rank": 2}}
    job |= {"sparsity": job["sparsity"] | {"inference": "INFERENCE_SPARSE"}}
    job |= {"checkpoint": {"every_steps": 5}, "training": job["training"] | {"ema_decay": 0.9}}
    # Every head of the first expert goes to rank 0, and of the second to rank 1.
    whole_head = {"query_end": 1, "key_transfer": "KEY_TRANSFER_ALL"}
    blocks = [
        {"items": [whole_head | {"head": head, "rank": rank} for head in range(2)]}
        for rank in (0, 0, 1, 1)
    ]
    with Attempt(job, tmp_path / "unbroken", ranks=2) as unbroken:
        unbroken.send({"layout": {"version": 1, "ranks": 2, "blocks": blocks}})
        unbroken.finish()
    last = {step["expert"]: step for step in unbroken.all("step")}
    for step, busy in ((last["high"], 0), (last["low"], 1)):
        assert (step["stage"], step["layout_version"]) == ("STAGE_SPARSE", "1")
        assert step["rank_attention_seconds"][1 - busy] == 0 < step["rank_attention_seconds"][busy]
    heads = unbroken.all("sparsity")[-1]["blocks"]
    assert len(heads) == 4
    assert heads[:2] != heads[2:]

    resumed = train(job, tmp_path / "resumed", checkpoints=unbroken.checkpoints()[:1])
    for figure in ("loss", "density"):
        assert resumed.figures(figure) == pytest.approx(unbroken.figures(figure)[5:], rel=1e-9)
    for name in ("high_noise_lora.safetensors", "low_noise_lora.safetensors"):
        ours, theirs = (load_file(run.checkpoints()[-1] / name) for run in (resumed, unbroken))
        assert_close(ours, theirs, 1e-6)
    state = json.loads((resumed.checkpoints()[-1] / "state.json").read_text())
    assert sum(int(expert["steps"]) for expert in state["experts"]) == 30
