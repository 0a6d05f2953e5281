"""What dsv answers before any cluster is involved."""

import re
import socket

import pytest

from tests.support.programs import ROOT


def test_every_command_has_examples_and_a_place_in_the_manual(programs):
    assert re.fullmatch(r"dsv \d+\.\d+\.\d+\n", programs.dsv("--version").stdout)
    listing = programs.dsv("--help").stdout.split("Commands:")[1].split("Examples:")[0]
    commands = re.findall(r"^  (\w+)", listing, re.MULTILINE)
    assert {"train", "prepare", "up", "submit", "watch", "sparsity", "plan"} <= set(commands)
    manual = (ROOT / "docs" / "cli.md").read_text()
    for command in commands:
        examples = re.split("examples?:", programs.dsv(command, "--help").stdout.lower())[1]
        assert f"dsv {command}" in examples
        assert f"`dsv {command}" in manual


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Commands:"),
        (["trian"], "did you mean train?"),
        (["get"], "JOB is required"),
        (["list", "--colour"], "--colour"),
        (["list", "--limit", "0"], "--limit is 0; allowed: a whole number from 1"),
        (["train", "nowhere"], "nowhere', which does not exist"),
        (["train", ".", "--steps", "-3"], "steps is '-3'; allowed: a whole number from 1"),
        (["train", ".", "--workers", "0"], "--workers is 0"),
        (["train", ".", "--attention", "flash"], "attention is 'flash'; allowed: dsv, dense"),
        (["train", ".", "--set", "density=0.1"], "did you mean sparsity.density?"),
        (["submit", "none.yaml"], "none.yaml: No such file"),
        (["up", "--device", "tpu"], "is 'tpu'; allowed: cpu, gpu"),
        (["prepare", "."], "--out"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_starts(programs, arguments, message):
    assert message in programs.dsv(*arguments, code=2).stderr
    assert not (programs.folder / "runs").exists()


def test_a_bad_job_file_is_refused_by_line(programs):
    (programs.folder / "job.yaml").write_text("data: .\nsparsity:\n  density: 12%\n")
    for command in ("train", "submit"):
        error = programs.dsv(command, "job.yaml", code=2).stderr
        assert "job.yaml: line 3: sparsity.density is '12%'; allowed: a number, above 0" in error


def test_a_missing_coordinator_has_its_own_exit_code(programs):
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*bound_but_not_listening.getsockname())
        error = programs.dsv("watch", "x", code=3, DSV_COORDINATOR=address).stderr
    assert address in error
    assert "dsv up" in error
