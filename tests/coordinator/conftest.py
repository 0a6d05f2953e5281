import contextlib

import pytest

from tests.support.service import Link, Service


@pytest.fixture
def start_service(programs):
    """start_service(workers, flags=(), worker_flags=()) gives a Service."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            service = Service(programs, *arguments, **options)
            stack.enter_context(service.client)
            return service

        yield start


@pytest.fixture
def new_link():
    with contextlib.ExitStack() as stack:
        yield lambda target: stack.enter_context(contextlib.closing(Link(target)))
