"""A real server in a process of its own, and real Chromium."""

import contextlib
import shutil
import socket
import subprocess

import pytest

import qsbx.sync
from tests.server.test_previews import FLAGS
from tests.support import cli, guests


class Site:
    """`host` is the server's own user's. `page` opens a browser that is signed in."""

    def __init__(self, stack, home, browser):
        self._stack, self.home, self._browser, self.complaints = stack, home, browser, []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.url = f"http://127.0.0.1:{free.getsockname()[1]}"
        self.start()
        stack.callback(self.stop)
        self.host = stack.enter_context(qsbx.sync.connect(qsbx.local_url(home)))

    def start(self):
        argv = [*cli.QSBX, "--home", self.home, "serve", "--http", self.url]
        self._server = subprocess.Popen(argv, stdout=subprocess.PIPE)
        assert self._server.stdout.readline()

    def stop(self):
        self._server.terminate()
        self._server.communicate()

    def create(self, name="web", **options):
        return self.host.create(name=name, persistent=True, **{**guests.SMALL, **options})

    def blank_page(self, **options):
        context = self._stack.enter_context(
            contextlib.closing(self._browser.new_context(**options))
        )
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: self.complaints.append(error))
        page.on("dialog", lambda dialog: self.complaints.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda said: "Policy" in said.text and self.complaints.append(said.text))
        page.on("request", lambda asked: "//127." in asked.url or self.complaints.append(asked.url))
        return page

    def page(self, path="/sandboxes", *, token=None, **options):
        page = self.blank_page(**options)
        if token is None:
            page.goto(self.host.console_link())
        else:
            page.goto(self.url)
            page.get_by_label("Token").fill(token.secret)
            page.keyboard.press("Enter")
        page.get_by_role("heading", name="Sandboxes").wait_for()
        page.goto(f"{self.url}/#{path}")
        return page


@contextlib.contextmanager
def open_site(home):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with contextlib.ExitStack() as stack:
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield (site := Site(stack, home, stack.enter_context(browser)))
        assert site.complaints == []


@pytest.fixture
def site(home):
    with open_site(home) as opened:
        yield opened


@pytest.fixture
def expect():
    from playwright.sync_api import expect

    return expect


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def answer(page, verb, **fields):
    """Fill in the open dialog's fields, by their names, and say yes."""
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        dialog.locator(f"[name={name}]").fill(value)
    press(dialog, verb)
    dialog.wait_for(state="detached")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def screen(page):
    return page.locator(".xterm-rows")


def enter(page, line):
    page.locator(".xterm-helper-textarea").focus()
    page.keyboard.type(f"{line}\n")
