import contextlib

import pytest

from tests.support.postgres import POSTGRES, Postgres
from tests.support.service import Link, PairedService, Service


@pytest.fixture
def start_service(programs):
    """start_service(workers, flags=(), worker_flags=()) gives a Service.

    With `database`, a PostgreSQL URL, it has a standby.
    """
    with contextlib.ExitStack() as stack:

        def start(workers=0, flags=(), *arguments, database=None, **options):
            if database:
                flags = (*flags, "--database", database)
            kind = PairedService if database else Service
            service = kind(programs, workers, flags, *arguments, **options)
            stack.enter_context(service.client)
            return service

        yield start


@pytest.fixture
def new_link():
    with contextlib.ExitStack() as stack:
        yield lambda target: stack.enter_context(contextlib.closing(Link(target)))


@pytest.fixture(scope="session")
def postgres():
    if POSTGRES is None:
        pytest.skip("needs `scripts/setup test`")
    with contextlib.closing(Postgres()) as server:
        yield server
