"""bf16 on NCCL ranks. The window selector holds the selections fixed."""

from random import Random

import pytest

from reference.comparison import CHECKPOINTING, GRADIENT_IN_MOMENT, assert_close, worst_error
from reference.flow import Samples
from reference.torch_wan import WanConfig, gradients, random_wan
from reference.trainer import read_slot, train, write_random_data
from tests.support import meshes
from tests.support.layout_switch import STEPS, train_across_a_switch

pytestmark = pytest.mark.gpu

HEADS = 5


@pytest.fixture(scope="module")
def setting(make_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    model = random_wan(WanConfig(2, HEADS, 128, 1024, in_channels=16, text_dim=64))
    data = write_random_data(folder / "data", [(7, 34, 38)], channels=16, text_dim=64)
    job = make_job(
        steps=STEPS,
        data=str(data),
        model={"pretrained": str(model.save_pretrained(folder / "wan"))},
        training={"precision": "PRECISION_BF16", "batch_size": 2, "micro_batch_size": 2},
        # The weights stay still, so that rounding cannot grow from step to step.
        optimizer=GRADIENT_IN_MOMENT | {"learning_rate": 1e-30},
        # The last step is the one compared, so it must stay sparse.
        sparsity={
            "selector": "SELECTOR_WINDOW",
            "group_size": 128,
            "inference": "INFERENCE_SPARSE",
        },
    )
    samples = Samples(data, seed=7, batch_size=2).of_step(STEPS)
    exact = gradients(model, samples, "cuda", mixed=False)
    # bf16 accuracy: twice the error that PyTorch's own mixed precision makes.
    return job, exact, 2 * worst_error(gradients(model, samples, "cuda", mixed=True), exact)[0]


@pytest.mark.parametrize("checkpointing", CHECKPOINTING.values(), ids=CHECKPOINTING)
def test_gradients_against_fp64(setting, tmp_path, checkpointing):
    job, exact, tolerance = setting
    job = job | {"training": job["training"] | checkpointing}
    run = train(job, tmp_path / "run", device="cuda")
    assert_close(read_slot(run.checkpoints()[-1], "moment1"), exact, tolerance)


@pytest.mark.parametrize("attention", ["ATTENTION_DENSE", "ATTENTION_DSV"])
def test_ranks_agree(setting, tmp_path, attention):
    job, _, tolerance = setting
    job = job | {"attention": attention}
    reference = train(job, tmp_path / "one", device="cuda")
    expected = read_slot(reference.checkpoints()[-1], "moment1")
    for ranks, groups in [(2, 1), (3, 1), (4, 2)]:
        spread = job | {"parallel": {"data_parallel": groups}}
        folder = tmp_path / str(ranks)
        run = train_across_a_switch(spread, folder, ranks, HEADS, device="cuda")
        assert (run.figures("density")[-1] < 0.5) == (attention == "ATTENTION_DSV")
        assert run.figures("loss") == pytest.approx(reference.figures("loss"), rel=2**-8)
        assert_close(read_slot(run.checkpoints()[-1], "moment1"), expected, tolerance)


@pytest.fixture(scope="module")
def short_run(setting, tmp_path_factory):
    job = setting[0] | {"steps": 2, "attention": "ATTENTION_DSV"}
    sparse_soon = {"max_dense_steps": 1, "ramp_steps": 0}
    job |= {"sparsity": job["sparsity"] | sparse_soon}
    return job, train(job, tmp_path_factory.mktemp("short") / "run", device="cuda")


@pytest.mark.parametrize(
    "having", [meshes.split_and_sharded, meshes.split_and_replicated, meshes.sharded_and_replicated]
)
def test_random_meshes_agree(setting, short_run, tmp_path, having):
    job, reference = short_run
    limits = {"most_ranks": 4, "heads": HEADS, "batch_size": 2, "splits": (1, 2, 4)}
    mesh = meshes.random_mesh(Random(having.__name__), having=having, **limits)
    run = mesh.train(job, tmp_path / "run", device="cuda", timeout_seconds=120)
    assert run.figures("density")[-1] < 0.5
    assert run.figures("loss") == pytest.approx(reference.figures("loss"), rel=2**-8)
    ours, theirs = (read_slot(each.checkpoints()[-1], "moment1") for each in (run, reference))
    assert_close(ours, theirs, setting[2])


# On Hopper, ranks that are multiples of 16 are merged into the weights by another kernel.
@pytest.mark.parametrize("rank", [8, 16])
def test_lora_gradients_match_the_cpus(setting, tmp_path, rank):
    job, _, tolerance = setting
    start = job | {
        "steps": 1,
        "lora": {"rank": rank, "alpha": 3 * rank},
        "optimizer": {"learning_rate": 0.01},
    }
    # After one update B is no longer zero, so A has a gradient too.
    resume = {"checkpoints": train(start, tmp_path / "start", device="cuda").checkpoints()}
    job = job | {"steps": 2, "lora": {"rank": rank, "alpha": 3 * rank}}
    exact = job | {"training": job["training"] | {"precision": "PRECISION_FP32"}}
    [ours] = train(job, tmp_path / "gpu", device="cuda", **resume).checkpoints()
    [theirs] = train(exact, tmp_path / "cpu", threads=8, **resume).checkpoints()
    assert_close(read_slot(ours, "moment1"), read_slot(theirs, "moment1"), tolerance)
