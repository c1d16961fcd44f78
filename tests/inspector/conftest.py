from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

import perdure
from perdure.web import create_app
from tests.inspector.gateway import PREFIX, Gateway
from tests.inspector.shop import SHOP
from tests.servers import program
from tests.web.serving import serving

expect.set_options(timeout=20_000)

_UNUSED_FEATURES = [
    # The switch replaces Playwright's own, so these repeat it. Some of them would call Google.
    *("AimEnabled", "AvoidCorsURLLoaderRestartOnRedirect", "AvoidUnnecessaryBeforeUnloadCheckSync"),
    *("DestroyProfileOnBrowserClose", "HttpsFirstBalancedModeAutoEnable", "HttpsUpgrades", "LensOverlay"),
    *("MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints", "PaintHolding", "PreconnectToSearch"),
    *("SuppressFullscreenFromUnfocusedView", "ThirdPartyStoragePartitioning"),
    # Nearly half of a navigation's cost is an address bar that nobody sees, and new frames and processes.
    *("InitialWebUI", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "WebUIOmniboxPopup", "WebUIReloadButton"),
    *("RenderDocument", "SpareRendererForSitePerProcess"),
]


# Playwright keeps an event loop running in this thread, which must end before other modules' tests start theirs.
@pytest.fixture(scope="module")
def profile():
    """One for all of a module's tests, since each new one costs Chromium a window."""
    path = program("chromium", "run .ci/servers, or install Debian's chromium")
    with sync_playwright() as playwright:
        arguments = ["--disable-background-networking", "--disable-gpu", "--disable-software-rasterizer"]
        arguments += ["--disable-smooth-scrolling"]  # A test would read a position that is still changing.
        arguments += [f"--disable-features={','.join(_UNUSED_FEATURES)}"]
        context = playwright.chromium.launch(executable_path=path, args=arguments).new_context()
        context.new_page()  # It keeps the window open.
        yield context


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda app, **options: stack.enter_context(serving(app, **options))


@pytest.fixture
def engine(tmp_path):
    with perdure.Engine(f"sqlite:///{tmp_path}/shop.db", [SHOP], retry=perdure.Retry(max_retries=0)) as engine:
        yield engine


@pytest.fixture
def site(engine, serve):
    return str(serve(create_app(engine)).base_url)


@pytest.fixture
def behind_gateway(serve):
    """Serves an engine behind a proxy that takes a prefix off each path."""
    with ExitStack() as stack:

        def start(engine, **options):
            port = serve(create_app(engine, **options), root_path=PREFIX).base_url.port
            return stack.enter_context(Gateway(port))

        yield start


@pytest.fixture
def page(profile, serve):
    """Fails the test if a script raises, a dialog opens, or the content security policy has to step in."""
    faults = []
    profile.clear_cookies()
    with profile.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        yield page
    assert faults == []
