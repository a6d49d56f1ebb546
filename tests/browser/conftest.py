from contextlib import ExitStack

import pytest

from tests.support.browser import Tab, chromium


@pytest.fixture(scope="package")
def browser():
    """Playwright holds this thread's event loop, so it must end before other tests begin."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a `Path` or a loopback URL in a `Tab`. Keywords go to Playwright's `new_context`."""
    with ExitStack() as contexts:

        def visit(target, **options):
            options = {"viewport": {"width": 390, "height": 800}, "color_scheme": "dark"} | options
            return Tab(contexts.enter_context(browser.new_context(**options)), target)

        yield visit
