import pytest

from tests.release.stored import stored_files
from tests.support.programs import Programs


@pytest.fixture
def stored():
    with stored_files() as root:
        yield root


@pytest.fixture
def programs(stored):
    """Runs the built programs among the release's files."""
    programs = Programs(stored)
    yield programs
    programs.close()
