"""Results depend on neither the number of ranks, nor their grouping, nor the layout."""

import pytest

from reference.comparison import GRADIENT_IN_MOMENT, assert_close
from reference.flow import Samples
from reference.trainer import Attempt, read_slot, train, write_random_data
from tests.support.layout_switch import STEPS, scattered_layout, train_across_a_switch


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


def test_groups_get_clips_of_one_size_in_the_documented_order(make_job, tmp_path):
    long, short = (5, 14, 22), (1, 6, 6)
    data = write_random_data(tmp_path / "data", [long, short] * 4)
    job = make_job(
        steps=10,
        data=str(data),
        training={"batch_size": 2},
        parallel={"data_parallel": 2},
        checkpoint={"every_steps": 2},
    )

    def tokens(**order):
        samples = Samples(data, seed=7, batch_size=2, steps=10, **order)
        return [
            sum(each.video[0].numel() // 4 for each in samples.of_step(step))
            for step in range(1, 11)
        ]

    run = train(job, tmp_path / "run", 2)
    assert run.figures("tokens") == tokens(bucket_steps=4)
    assert set(run.figures("tokens")[:8]) == {2 * 385, 2 * 9} != set(tokens()[:8])

    # A run that began in the order drawn, as those of 0.1.0 did, goes on in it.
    drawn = job | {"steps": 2, "parallel": {}, "training": job["training"] | {"bucket_steps": 1}}
    begun = train(drawn, tmp_path / "begun").checkpoints()
    assert train(job, tmp_path / "rest", 2, checkpoints=begun).figures("tokens") == tokens()[2:]
