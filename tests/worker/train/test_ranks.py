"""Results depend on neither the number of ranks, nor their grouping, nor the layout."""

import pytest
import torch

from tests.support.comparison import GRADIENT_IN_MOMENT, assert_close, worst_error
from tests.support.flow import Samples
from tests.support.torch_wan import WanConfig, gradients, random_wan
from tests.support.trainer import Attempt, read_slot, train, write_random_data

# Enough that a layout pushed after the third step arrives before the last.
STEPS = 18


def scattered_layout(version, ranks, heads):
    """Cuts every head unevenly over the ranks, with both ways of getting keys."""
    cuts = [0, 0.3, 0.45, 1]
    transfers = ["KEY_TRANSFER_ALL", "KEY_TRANSFER_SELECTED"]
    blocks = [
        {
            "items": [
                {
                    "head": head,
                    "query_begin": cuts[part],
                    "query_end": cuts[part + 1],
                    "rank": (block + head + part) % ranks,
                    "key_transfer": transfers[(head + block) % 2],
                }
                for head in range(heads)
                for part in range(3)
            ]
        }
        for block in range(2)
    ]
    return {"layout": {"version": version, "ranks": ranks, "blocks": blocks}}


def train_across_a_switch(job, folder, ranks, heads=5, **options):
    with Attempt(job, folder, ranks, **options) as run:
        run.wait_for_step(3)
        group = ranks // job.get("parallel", {}).get("data_parallel", 1)
        run.send(scattered_layout(1, group, heads))
        run.finish()
    versions = run.figures("layout_version")
    assert (versions[2], versions[-1]) == (0, 1)
    return run


def assert_same_run(run, reference, tolerance=1e-9):
    for figure in ("loss", "gradient_norm", "density", "tokens"):
        assert run.figures(figure) == pytest.approx(reference.figures(figure), rel=tolerance)
    held_out = reference.all("step")[-1]["validation_loss"]
    assert run.all("step")[-1]["validation_loss"] == pytest.approx(held_out, rel=tolerance)
    assert reference.checkpoints()
    for ours, theirs in zip(run.checkpoints(), reference.checkpoints(), strict=True):
        for slot in ("moment1", "weight"):
            assert_close(read_slot(ours, slot), read_slot(theirs, slot), tolerance)


@pytest.fixture(scope="module", params=["ATTENTION_DENSE", "ATTENTION_DSV"])
def one_rank(request, make_job, tmp_path_factory):
    job = make_job(
        steps=STEPS,
        attention=request.param,
        training={"batch_size": 3, "micro_batch_size": 2},
        optimizer=GRADIENT_IN_MOMENT,
        checkpoint={"every_steps": 3},
    )
    run = train(job, tmp_path_factory.mktemp("one") / "run")
    assert (min(run.figures("density")) < 0.8) == (request.param == "ATTENTION_DSV")
    return job, run


@pytest.mark.parametrize(("ranks", "groups"), [(2, 1), (3, 1), (2, 2), (4, 2)])
def test_losses_and_gradients_equal_one_ranks(one_rank, tmp_path, ranks, groups):
    job, reference = one_rank
    job = job | {"parallel": {"data_parallel": groups}}
    assert_same_run(train_across_a_switch(job, tmp_path / "run", ranks), reference)


def test_lora_on_groups_that_do_not_divide_the_batch(make_job, tmp_path):
    job = make_job(lora={"rank": 3}, training={"batch_size": 4}, optimizer=GRADIENT_IN_MOMENT)
    spread = train(job | {"parallel": {"data_parallel": 3}}, tmp_path / "three", 3)
    assert_same_run(spread, train(job, tmp_path / "one"))


def test_fresh_weights_and_each_ranks_share_of_the_state(make_job, tmp_path):
    job = make_job(steps=2, model={"pretrained": "", "heads": 3, "ffn_dim": 1000})
    one, three = (train(job, tmp_path / str(ranks), ranks) for ranks in (1, 3))
    assert_same_run(three, one)
    whole = (one.checkpoints()[0] / "shard-00000.safetensors").stat().st_size
    shards = [path.stat().st_size for path in three.checkpoints()[0].glob("shard-*")]
    assert shards == pytest.approx([whole / 3] * 3, rel=0.03)


def test_a_bad_layout_is_refused_and_training_goes_on(make_job, tmp_path):
    with Attempt(make_job(steps=30), tmp_path / "run", ranks=2) as run:
        run.wait_for_step(1)
        run.send(scattered_layout(1, ranks=2, heads=4))
        run.wait_for_step(15)
        run.send(scattered_layout(0, ranks=2, heads=5))
        run.finish()
    assert [refused["version"] for refused in run.all("layout_refused")] == ["1", "0"]
    assert run.figures("layout_version") == [0] * 30


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnGpu:
    """bf16 on NCCL ranks that share the GPU. The window selector holds the selections fixed."""

    HEADS = 5

    @pytest.fixture(scope="class")
    def setting(self, make_job, tmp_path_factory):
        folder = tmp_path_factory.mktemp("gpu")
        model = random_wan(WanConfig(2, self.HEADS, 128, 1024, in_channels=16, text_dim=64))
        data = write_random_data(folder / "data", [(7, 34, 38)], channels=16, text_dim=64)
        job = make_job(
            steps=STEPS,
            data=str(data),
            model={"pretrained": str(model.save_pretrained(folder / "wan"))},
            training={"precision": "PRECISION_BF16", "batch_size": 2, "micro_batch_size": 2},
            # The weights stay still, so that rounding cannot grow from step to step.
            optimizer=GRADIENT_IN_MOMENT | {"learning_rate": 1e-30},
            sparsity={"selector": "SELECTOR_WINDOW", "group_size": 128},
        )
        samples = Samples(data, seed=7, batch_size=2).of_step(STEPS)
        exact = gradients(model, samples, "cuda", mixed=False)
        # bf16 accuracy: twice the error that PyTorch's own mixed precision makes.
        return job, exact, 2 * worst_error(gradients(model, samples, "cuda", mixed=True), exact)[0]

    @pytest.mark.parametrize("recompute", ["RECOMPUTE_ALL", "RECOMPUTE_NONE"])
    def test_gradients_against_fp64(self, setting, tmp_path, recompute):
        job, exact, tolerance = setting
        job = job | {"training": job["training"] | {"recompute": recompute}}
        run = train(job, tmp_path / "run", device="cuda:0")
        assert_close(read_slot(run.checkpoints()[-1], "moment1"), exact, tolerance)

    @pytest.mark.parametrize("attention", ["ATTENTION_DENSE", "ATTENTION_DSV"])
    def test_ranks_agree(self, setting, tmp_path, attention):
        job, _, tolerance = setting
        job = job | {"attention": attention}
        reference = train(job, tmp_path / "one", device="cuda:0")
        expected = read_slot(reference.checkpoints()[-1], "moment1")
        for ranks, groups in [(2, 1), (3, 1), (4, 2)]:
            spread = job | {"parallel": {"data_parallel": groups}}
            folder = tmp_path / str(ranks)
            run = train_across_a_switch(spread, folder, ranks, self.HEADS, device="cuda:0")
            assert (run.figures("density")[-1] < 0.5) == (attention == "ATTENTION_DSV")
            assert run.figures("loss") == pytest.approx(reference.figures("loss"), rel=2**-8)
            assert_close(read_slot(run.checkpoints()[-1], "moment1"), expected, tolerance)
