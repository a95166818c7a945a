"""The built site on loopback, in headless Chromium with its software WebGPU adapter."""

import contextlib
import functools
import http.server
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

SITE = Path(__file__).parents[2] / "build" / "web" / "site"


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def served(folder):
    handler = functools.partial(QuietHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def site():
    if not (SITE / "foveal_core.wasm").exists():
        pytest.skip("needs the site that `scripts/test web` builds")
    return SITE


@pytest.fixture(scope="session")
def address(site):
    with served(site) as address:
        yield address


@pytest.fixture(scope="session")
def project(site, tmp_path_factory):
    """A user's folder, into which the packed module is installed, and its address."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(Path(__file__).parent / "project", folder, dirs_exist_ok=True)
    pack = ["npm", "pack", "--offline", "--silent", site]
    packed = subprocess.check_output(pack, cwd=folder, text=True)
    install = ["npm", "install", "--offline", "--no-audit", "--no-fund", packed.strip()]
    subprocess.run(install, cwd=folder, check=True)
    with served(folder) as address:
        yield folder, address


@pytest.fixture(scope="session")
def context(address):
    flags = [
        "--enable-unsafe-webgpu",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
        # No name resolves, so the browser reaches nothing but the test's own server.
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        context = browser.new_context(base_url=address)
        context.set_default_timeout(600_000)
        yield context
        browser.close()


@pytest.fixture
def page(context):
    with context.new_page() as page:
        yield page
