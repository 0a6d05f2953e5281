"""A PostgreSQL server of the tests' own, on a Unix socket."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import Programs

POSTGRES = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default=None)


def run_client(program, url, *arguments, stdin=None):
    command = [POSTGRES.with_name(program), "--dbname", url, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Postgres:
    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="dsv-postgres-"))
        self._programs = Programs(self._folder, POSTGRES.parent)
        self._numbers = itertools.count()
        self._user = ()
        if os.geteuid() == 0:  # It refuses to run as root.
            shutil.chown(self._folder, "nobody")
            unprivileged = ("--reuid=nobody", "--regid=nogroup", "--clear-groups")
            self._user = (shutil.which("setpriv"), *unprivileged, "--pdeathsig=KILL")
        made = self._start("initdb", "-D", "data", "-U", "dsv", "-A", "trust", "--no-sync")
        assert made.finish() == 0, made.output
        self.start()

    def _start(self, program, *arguments):
        return self._programs.start(*self._user, POSTGRES.with_name(program), *arguments)

    def start(self):
        self._server = self._start("postgres", "-D", "data", "-k", self._folder, "-h", "")
        self._server.wait_for_output("ready to accept connections")

    def stop(self):
        self._server.signal(signal.SIGINT)
        self._server.finish()

    def new_database(self):
        """Returns its URL."""
        name = f"dsv{next(self._numbers)}"
        url = f"postgresql:///{{}}?user=dsv&host={self._folder}"
        run_client("psql", url.format("postgres"), "-c", f"CREATE DATABASE {name}")
        return url.format(name)

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)
