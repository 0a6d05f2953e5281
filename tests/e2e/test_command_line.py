"""What dsv answers before any cluster is involved."""

import re
import socket

import pytest

from tests.support.programs import ROOT


def options_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def options_in_tables(text):
    return options_in(" ".join(re.findall(r"^\| (`--.*?) \|", text, re.MULTILINE)))


def test_the_manual_describes_exactly_the_commands_and_options_that_exist(programs):
    assert re.fullmatch(r"dsv \d+\.\d+\.\d+\n", programs.dsv("--version").stdout)
    listing = programs.dsv("--help").stdout.split("Commands:")[1].split("Examples:")[0]
    commands = re.findall(r"^  (\w+)", listing, re.MULTILINE)
    manual = (ROOT / "docs/cli.md").read_text()
    sections = dict(
        re.findall(r"^###? (.*?)\n(.*?)(?=^###? |\Z)", manual, re.MULTILINE | re.DOTALL)
    )
    described = {
        name: text for title, text in sections.items() for name in re.findall(r"dsv (\w+)", title)
    }
    assert described.keys() == set(commands)
    shared = options_in_tables(sections["Reaching the coordinator"]) | {"--help", "--json"}

    for command, text in described.items():
        usage, examples = re.split("(?i)examples?:", programs.dsv(command, "--help").stdout)
        assert f"dsv {command}" in examples
        defined = options_in(" ".join(re.findall(r"^  (-.*?)(?:  |$)", usage, re.MULTILINE)))
        if page := re.search(r"\]\(([\w-]+\.md)\S*\) describes its\s+options", text):
            assert defined - shared - options_in((ROOT / "docs" / page[1]).read_text()) == set()
        else:
            assert options_in_tables(text) == defined - shared, command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Commands:"),
        (["trainn"], "did you mean train?"),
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
