"""Which checkpoints stay, and what happens to a run that is shared, copied or cancelled."""

import fcntl
import shutil

import pytest
from dsv.v1 import job_service_pb2 as api
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dsv.client import ServiceError
from reference.torch_wan import WanConfig, random_wan
from reference.trainer import write_random_data
from tests.support.programs import read_metrics, wait_until
from tests.support.service import checkpoints_in, http_get

EVERY_FIVE = {"checkpoint__every_steps": 5, "validation__every_steps": 5}


@pytest.fixture(scope="module")
def lora_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    sizes = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 16}
    config = WanConfig(**sizes, in_channels=4, text_dim=24, freq_dim=32)
    model = random_wan(config).save_pretrained(folder / "model")
    data = write_random_data(folder / "data", [(1, 8, 8)])
    return {"data": data, "model__pretrained": model, "lora__rank": 2}


def linked_step(run, name):
    return int((run / name).readlink().name.removeprefix("step-"))


def wait_for_end(service, job_id):
    return service.wait_for(job_id, lambda job: job.HasField("end_time"), "its end")


def test_the_best_checkpoint_is_kept_and_named(start_service, tmp_path):
    service = start_service(1)
    run = tmp_path / "run"
    job = service.finish(service.run("best=10", steps=40, output=run, **EVERY_FIVE))
    assert checkpoints_in(run) == [10, 30, 35, 40]
    assert [(each.step, each.validation_loss) for each in job.checkpoints if each.best] == [
        (10, 0.5)
    ]
    assert (linked_step(run, "best"), job.state_reason) == (10, "")

    # A later job knows it too, although the database has forgotten the first.
    service.client.delete(job.job_id)
    keys = {"checkpoint__resume_from": run, "checkpoint__keep": 1, **EVERY_FIVE}
    service.finish(service.run("best=10", steps=60, output=run, **keys))
    assert checkpoints_in(run) == [10, 60]


def test_a_lora_keeps_every_checkpoint_unless_told(start_service, lora_job):
    service = start_service(1)
    keys = {"steps": 30, **EVERY_FIVE, **lora_job}
    jobs = [service.run(**keys), service.run(**keys, checkpoint__keep=2)]
    kept = [[each.step for each in service.finish(job).checkpoints] for job in jobs]
    assert kept == [[5, 10, 15, 20, 25, 30], [25, 30]]


@pytest.mark.parametrize(
    ("script", "keep", "sound", "cause"),
    [
        ("best=40 diverge=18", 3, [5, 10, 15], "the validation loss rose from 0.525 at step 15"),
        # The weights of step 15 are the ones that give step 16 its loss.
        ("diverge=16 step_ms=30", 1, [10], "the training loss rose"),
        ("skip=18", 3, [5, 10, 15], "not finite"),
    ],
)
def test_a_diverged_run_warns_keeps_sound_checkpoints_and_fails(
    start_service, script, keep, sound, cause
):
    service = start_service(1)
    job_id = service.run(script, steps=40, checkpoint__keep=keep, **EVERY_FIVE)
    job = wait_for_end(service, job_id)
    assert job.state == api.JOB_STATE_FAILED
    assert checkpoints_in(service.output(job_id)) == sound + [30, 35, 40][-keep:]
    assert [each.step for each in job.checkpoints if not each.unsound] == sound
    assert cause in job.state_reason
    assert f"step-{sound[-1]:08}, which is sound" in job.state_reason
    assert sum("has diverged" in warning for warning in service.events(job_id, "warning")) == 1
    service.client.resume(job_id)
    assert cause in wait_for_end(service, job_id).state_reason


def test_a_second_coordinator_is_refused_a_live_job_s_folder(start_service, tmp_path):
    service = start_service(1)
    run = tmp_path / "run"
    job_id = service.run("hold=3", output=run)
    service.wait_for_step(job_id, 3)
    with service.second_coordinator() as second:

        def check_refused(**keys):
            with pytest.raises(ServiceError, match=f"job {job_id} of another coordinator is using"):
                second.submit({"data": service.data, "output": run, **keys})

        check_refused()
        service.coordinator.kill()
        check_refused()  # The ranks are still training.
        service.start_coordinator()
        service.programs.dsv("pause", job_id, "--wait")
        service.coordinator.kill()
        service.start_coordinator()
        service.finish(service.run())
        check_refused(checkpoint={"resume_from": run})

        service.client.resume(job_id)
        service.finish(job_id)
        second.submit({"data": service.data, "output": run, "checkpoint.resume_from": run})


def test_a_job_never_resumes_from_work_done_since_it_was_admitted(start_service, tmp_path):
    service = start_service()
    run = tmp_path / "run"
    # Another coordinator's job has started here, on storage that shows no locks.
    (run / "attempts/1").mkdir(parents=True)
    label = '{"format": "dsv-attempt", "format_version": 1, "job_id": "theirs", "token": "t"}'
    (run / "attempts/1/attempt.json").write_text(label)
    job_id = service.run(output=run)
    (run / "attempts/1/checkpoints/step-00000005").mkdir(parents=True)
    service.start_worker("w0")
    assert "job theirs has used" in wait_for_end(service, job_id).state_reason
    assert [path.name for path in (run / "attempts").iterdir()] == ["1"]


@pytest.mark.parametrize("start", ["", "checkpoint"])
def test_a_copy_of_a_paused_run_resumes_without_its_links(start_service, tmp_path, start):
    service = start_service(1)
    original = service.run("best=8 hold=7", output=tmp_path / "run", **EVERY_FIVE)
    service.wait_for_step(original, 7)
    service.programs.dsv("pause", original, "--wait")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=False)

    job_id = service.run("best=15", output=copy, checkpoint__resume_from=copy / start, **EVERY_FIVE)
    job = service.finish(job_id)
    assert (job.attempt, job.training.resumed_step) == (1, 7)
    assert (linked_step(copy, "checkpoint"), linked_step(copy, "best")) == (20, 15)
    assert (copy / "checkpoint.copy-1/state").read_text().startswith("7 ")
    assert any("checkpoint.copy-1" in warning for warning in service.events(job_id, "warning"))
    service.client.resume(original)
    service.finish(original)


def test_a_checkpoint_stays_while_a_reader_locks_it(start_service):
    service = start_service(1)
    job_id = service.run("hold=6", steps=30, checkpoint__keep=1, **EVERY_FIVE)
    run = service.output(job_id)
    wait_until((run / "checkpoint").exists, "a checkpoint")
    with (run / "checkpoint/state").open() as file:
        fcntl.lockf(file, fcntl.LOCK_SH)
        service.finish(job_id)
    assert checkpoints_in(run) == [5, 30]
    service.finish(
        service.run(steps=35, output=run, checkpoint__resume_from=run, checkpoint__keep=1)
    )
    assert checkpoints_in(run) == [35]


def test_a_lora_file_is_held_for_the_queued_job_that_starts_from_it(start_service, lora_job):
    service = start_service(1)
    source = service.run("hold=6", steps=30, checkpoint__keep=1, **EVERY_FIVE)
    run = service.output(source)
    wait_until((run / "checkpoint").exists, "a checkpoint")
    file = (run / "checkpoint/state").resolve()
    queued = service.run("hold=3", lora__start_from=run / "checkpoint/state", **lora_job)
    assert service.client.get(queued).spec.lora.start_from == str(file)
    wait_until(lambda: list(run.glob("attempts/1/checkpoints/*.held-by-*")), "the hold")
    service.finish(source)
    assert file.exists()
    service.finish(queued)
    wait_until(lambda: not list(run.glob("attempts/1/checkpoints/*.held-by-*")), "the release")


@pytest.mark.parametrize(("flags", "kept"), [((), [5, 7]), (("--no-checkpoint",), [5])])
def test_cancelling_checkpoints_first_unless_told_not_to(start_service, flags, kept):
    service = start_service(2)
    job_id = service.run("hold=7", ranks=2, **EVERY_FIVE)
    service.wait_for_step(job_id, 7)
    assert "cancelled" in service.programs.dsv("cancel", job_id, "--wait", *flags).stdout
    assert checkpoints_in(service.output(job_id)) == kept
    if not flags:
        assert linked_step(service.output(job_id), "checkpoint") == 7


def test_a_gradient_check_reaches_the_history_tensorboard_and_prometheus(start_service):
    service = start_service(1)
    job_id = service.run("check=4 best=5 hold=9", **EVERY_FIVE)
    service.wait_for_step(job_id, 9)
    page = http_get(f"http://{service.addresses['http']}/metrics")
    gauges = {"gradient_cosine": 0.875, "target_gradient_cosine": 0.75}
    for name, value in (gauges | {"prediction_distance_ratio": 0.25}).items():
        assert f'dsv_job_{name}{{job_id="{job_id}"}} {value}\n' in page
    service.finish(job_id)

    run = service.output(job_id)
    lines = {line["step"]: line for line in read_metrics(run) if "gradient_check" in line}
    assert list(lines) == [4, 8, 12, 16, 20]
    figures = {"cosine": 0.875, "prediction_distance": 0.25, "target_cosine": 0.75}
    assert lines[4]["gradient_check"].items() >= figures.items()
    assert lines[4]["metrics"] == {"checks": 1}
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    for name, value in figures.items():
        points = [(event.step, event.value) for event in board.Scalars(f"gradient_check/{name}")]
        assert points == [(step, value) for step in lines]
    assert [event.step for event in board.Scalars("loss/validation")] == [0, 5, 10, 15, 20]
