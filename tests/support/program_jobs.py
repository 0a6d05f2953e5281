"""Submits jobs that name a program to a Service."""

import os
from pathlib import Path

# A root worker would run programs as nobody, who cannot enter the tests' folders.
ALLOW_PROGRAMS = ("--allow-programs", "--program-user", os.geteuid())
COUNTING_PROGRAM = Path(__file__).with_name("counting_program.py")


def run_program(service, *command, ranks=1, **keys):
    """Submits a job; `a__b` stands for the key a.b. Returns its id."""
    spec = {"program.command": list(map(str, command)), "parallel.ranks": ranks}
    spec |= {"program.folder": str(service.programs.folder)}
    return service.client.submit(spec | {k.replace("__", "."): v for k, v in keys.items()}).job_id
