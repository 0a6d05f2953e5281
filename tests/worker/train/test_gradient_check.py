"""A job compares its gradient with dense attention's, and by default holds their cosine."""

import statistics

import pytest
import torch

from reference.comparison import GRADIENT_IN_MOMENT
from reference.trainer import read_slot, train, write_random_data
from tests.python.attention import local_wan

NO_UPDATES = GRADIENT_IN_MOMENT | {"learning_rate": 1e-30}


def checks_of(run):
    steps = run.all("step")
    return {int(step["step"]): step["gradient_check"] for step in steps if "gradient_check" in step}


def true_cosine(job, folder):
    """Of the last step, from the gradients in a sparse and a dense run's checkpoints."""
    runs = [
        train(job | {"attention": f"ATTENTION_{kind}"}, folder / kind) for kind in ("DSV", "DENSE")
    ]
    slots = [read_slot(run.checkpoints()[-1], "moment1") for run in runs]
    gradients = [torch.cat([slot[name] for name in sorted(slot)]).double() for slot in slots]
    return float(torch.cosine_similarity(*gradients, 0)), runs[0]


def test_the_jobs_cosine_is_that_of_the_two_gradients(make_job, tmp_path):
    data = write_random_data(tmp_path / "data", [(5, 14, 22)])
    sparsity = {"density": 0.15, "tail": False, "ramp_steps": 0, "check_every_steps": 1}
    job = make_job(data=str(data), optimizer=NO_UPDATES, sparsity=sparsity)
    expected, run = true_cosine(job, tmp_path)
    assert expected < 0.999
    assert checks_of(run).keys() == {3, 4}
    assert checks_of(run)[4]["cosine"] == pytest.approx(expected, abs=1e-9)
    assert checks_of(run)[4]["prediction_distance"] > 0
    assert "target_cosine" not in checks_of(run)[4]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_checks_change_no_update(make_job, tmp_path, batch_size):
    def run(every):
        keys = {"sparsity": {"check_every_steps": every}, "training": {"batch_size": batch_size}}
        return train(make_job(attention="ATTENTION_DSV", steps=8, **keys), tmp_path / str(every))

    checked, unchecked = run(1), run(0)
    assert checks_of(checked)
    assert not checks_of(unchecked)
    for figure in ("loss", "gradient_norm", "density"):
        assert checked.figures(figure) == unchecked.figures(figure)


def test_any_mesh_finds_the_same_cosines_and_budgets(make_job, tmp_path):
    job = make_job(attention="ATTENTION_DSV", steps=7, training={"batch_size": 2})
    job["sparsity"] = {"group_size": 32, "max_dense_steps": 4, "dense_above": 1}
    one = train(job, tmp_path / "one")
    assert len(checks_of(one)) >= 2
    meshes = [
        {"data_parallel": 2, "weight_shards": 1},
        {"data_parallel": 2},
        {"tensor_parallel": 1},
    ]
    for index, mesh in enumerate(meshes):
        run = train(job | {"parallel": mesh}, tmp_path / str(index), ranks=2)
        assert run.figures("density") == pytest.approx(one.figures("density"), rel=1e-9)
        for step, check in checks_of(one).items():
            for figure in ("cosine", "prediction_distance"):
                assert checks_of(run)[step][figure] == pytest.approx(check[figure], rel=1e-7)


def test_the_default_finish_has_dense_losses_and_sparse_gradients(make_job, tmp_path):
    data = write_random_data(tmp_path / "data", [(5, 14, 22)])
    job = make_job(data=str(data), steps=10, optimizer=NO_UPDATES)
    job["sparsity"] = {"group_size": 32, "dense_above": 1, "gradient_cosine": 0.5}
    cosine, sparse = true_cosine(job, tmp_path)
    dense = train(job | {"attention": "ATTENTION_DENSE"}, tmp_path / "again").figures("loss")
    assert sparse.figures("loss")[-2] != pytest.approx(dense[-2], rel=1e-9)
    assert sparse.figures("loss")[-1] == pytest.approx(dense[-1], rel=1e-12)
    assert sparse.figures("density")[-1] < 1
    assert 0.5 < cosine < 1 - 1e-12
    assert "last_comparison" not in (sparse.checkpoints()[-1] / "state.json").read_text()


def test_with_no_sparsity_key_a_job_goes_sparse_and_holds_the_target(tmp_path):
    local_wan.make_model().save_pretrained(tmp_path / "model")
    data = write_random_data(tmp_path / "data", [local_wan.GRID] * 4, text_dim=8)
    job = {"data": str(data), "steps": 50, "model": {"pretrained": str(tmp_path / "model")}}
    run = train(job, tmp_path / "run")
    densities = run.figures("density")
    assert densities[:5] == [1] * 5
    assert max(densities[10:]) < 0.5
    checks = checks_of(run)
    assert max(checks) > 10
    assert {check["target_cosine"] for check in checks.values()} == {0.97}
    assert 0.975 < statistics.fmean(check["cosine"] for check in checks.values()) < 1 - 1e-6
