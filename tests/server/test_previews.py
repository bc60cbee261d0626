"""A development server in another origin's frame, in real Chromium."""

import contextlib
import html
import http.server
import shutil
import threading
from pathlib import Path

import pytest

import qsbx.sync
from tests.images.conftest import cached_data, data, own_images  # noqa: F401
from tests.support.folders import fill

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.usefixtures("data")]

MODULES = Path(__file__).parents[2] / "node_modules"
VITE = ["vite", "rollup", "@rollup", "esbuild", "@esbuild", "postcss", "nanoid", "picocolors"]
VITE += ["source-map-js", "fdir", "picomatch", "tinyglobby"]
APP = {
    "index.html": '<h1></h1><script type="module" src="/main.js"></script>',
    "main.js": "document.querySelector('h1').textContent = 'first'",
}
# No name resolves, so the browser reaches nothing but this machine's loopback.
FLAGS = [
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE localhost",
]


@contextlib.contextmanager
def site():
    """Yield an origin whose page at /URL shows that URL in a frame."""

    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<iframe src="{html.escape(self.path[1:])}"></iframe>'.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://localhost:{server.server_port}"
        finally:
            server.shutdown()


def test_only_an_allowed_origin_shows_the_page_which_reloads_at_an_edit(home, scratch):
    from playwright.sync_api import expect, sync_playwright

    app = fill(scratch / "app", APP)
    with (
        site() as allowed,
        site() as other,
        qsbx.sync.open_sandbox(home=home, image="data") as sb,
        sb.sync(app, "app"),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser,
    ):
        sb.files.upload(MODULES, "node_modules", exclude=["/*", *(f"!/{name}" for name in VITE)])
        sb.spawn("node ../node_modules/vite/bin/vite.js --host 127.0.0.1", cwd="app")
        sb.wait_for_port(5173, timeout=600)
        url, page = sb.expose(5173, embed=[allowed]), browser.new_page()
        page.set_default_timeout(300_000)
        heading = page.frame_locator("iframe").locator("h1")

        with page.expect_console_message(lambda message: "connected" in message.text):
            page.goto(f"{allowed}/{url}")
        expect(heading).to_have_text("first", timeout=300_000)
        fill(app, {"main.js": APP["main.js"].replace("first", "second")})
        expect(heading).to_have_text("second", timeout=300_000)  # It is told over a WebSocket.

        # Both are of one site, so the second is refused although it has the first's cookie.
        for address in (url, url.partition("?")[0]):
            with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
                page.goto(f"{other}/{address}")
            assert heading.filter(has_text="second").count() == 0

        page.goto(f"{allowed}/{sb.expose(5173)}")
        expect(page.frame_locator("iframe").locator("body")).to_contain_text("embed=")
