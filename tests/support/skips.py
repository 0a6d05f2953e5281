"""The markers `gpu` and `root` skip a test where those are lacking. In CI any other skip fails."""

import os

import pytest

_EXCUSES = ("gpu", "root")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; the `gpu` fixture implies it")
    config.addinivalue_line("markers", "root: needs root")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker("gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def _judged(report, is_excused):
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if os.environ.get("DSV_CI") and is_skip and not is_excused:
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}\nIn CI only a test marked gpu or root may skip."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _judged((yield), any(map(item.get_closest_marker, _EXCUSES)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield), is_excused=False)
