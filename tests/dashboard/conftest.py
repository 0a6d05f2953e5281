import os
import shutil

import pytest

NEEDS = "needs `scripts/setup monitoring`"


@pytest.fixture(scope="session")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason=NEEDS)
    chromium = shutil.which("chromium") or pytest.skip(NEEDS)
    playwright.expect.set_options(timeout=300_000)
    with playwright.sync_playwright() as driver:
        # Chromium's sandbox refuses to run as root, as containers do.
        yield driver.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(browser):
    """A browser tab. The test fails if a script in it throws, or breaks the content policy."""
    tab = browser.new_page(viewport={"width": 1280, "height": 860})
    tab.set_default_timeout(300_000)
    faults = []
    tab.on("pageerror", lambda error: faults.append(error.message))
    tab.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
    yield tab
    tab.close()
    assert faults == []
