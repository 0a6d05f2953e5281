"""In CI, a test that skips for want of anything but a GPU or root fails."""

import os
import re

import pytest

_EXCUSES = re.compile(r"\b(GPUs?|Hopper|needs root)\b")


def _judged(report):
    if os.environ.get("DSV_CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not _EXCUSES.search(reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nIn CI only a missing GPU or root excuses a test."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _judged((yield))
