import json

import pytest

from tests.release.stored import RELEASES, stored_files
from tests.support.programs import Programs


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release):
    with stored_files(release) as root:
        yield root


@pytest.fixture
def expected(stored):
    return json.loads((stored / "expected.json").read_text())


@pytest.fixture
def programs(stored):
    """Runs the built programs among the release's files."""
    programs = Programs(stored)
    yield programs
    programs.close()
