"""Signing in and out, tenants, hostile text, and other origins."""

import contextlib
import re

import httpx
import pytest

from tests.console.conftest import enter, press, row, screen
from tests.server import test_previews
from tests.support import cli

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)<\\script>\u202e"
SHOWN = HOSTILE.replace("\u202e", r"\u202e")
VIEWS = ["/sandboxes", "/new", "/host", "/images", "/storage", "/store", "/audit", "/tokens"]
TABS = ["overview", "terminal", "files", "jobs", "ports", "network", "checkpoints", "audit"]


def test_all_text_of_a_guest_or_a_user_stays_text(site, expect):
    sb = site.create(labels={"note": HOSTILE})
    pages = {"page.html": "<script>alert(3)</script>", "a.svg": "<svg onload='alert(4)'/>"}
    for name, text in {HOSTILE: "", "fake.png": pages["a.svg"], **pages}.items():
        sb.files.write(name, text)
    title_and_link = r"\e]0;owned\a\e]8;;javascript:alert(5)\aclick\e]8;;\a"
    script = f'printf "{title_and_link}\\n"; echo "$0"; sleep 999; :'
    job = sb.spawn(["bash", "-c", script, HOSTILE])
    page = site.page()
    for path, text in [
        ("/sandboxes", SHOWN),
        ("/sandboxes/web", f"note={SHOWN}"),
        ("/sandboxes/web/files", SHOWN),
        ("/sandboxes/web/jobs", SHOWN),
        ("/sandboxes/web/audit", "<img src=x"),
        ("/sandboxes/web/files?path=<img src=x>", "No such file"),
        (f"/sandboxes/web/jobs?job={job.id}", "click"),
    ]:
        page.goto(f"{site.url}/#{path}")
        expect(page.get_by_role("main")).to_contain_text(text)
        assert page.locator("main img, main script").count() == 0
    expect(screen(page)).to_contain_text("<img src=x")
    screen(page).get_by_text("click").click(force=True)
    assert page.title() == "web · qsbx"
    for name, text in pages.items():
        page.goto(f"{site.url}/#/sandboxes/web/files?path=/workspace/{name}")
        expect(page.get_by_label("Contents")).to_have_value(text)
    page.goto(f"{site.url}/#/sandboxes/web/files?path=/workspace/fake.png")
    page.goto(page.locator("img.picture").get_attribute("src"))
    assert page.locator("svg").count() == 0


def test_two_tenants_see_only_their_own(site, expect):
    pages, ids = {}, {}
    for name in ("ann", "bob"):
        token = site.host.tokens.create(tenant=name, max_sandboxes=2)
        headers = {"Authorization": f"Bearer {token.secret}"}
        with httpx.Client(base_url=f"{site.url}/v1", headers=headers, timeout=120) as api:
            made = api.post("/sandboxes", json={"name": f"{name}-box", "memory": "256M"})
            ids[name] = made.json()["id"]
            api.post("/volumes", json={"name": f"{name}-disk", "size": "16M"}).raise_for_status()
        pages[name] = site.page(token=token)
    for name, other in (("ann", "bob"), ("bob", "ann")):
        page = pages[name]
        for path, text in [
            ("/sandboxes", f"{name}-box"),
            ("/storage", f"{name}-disk"),
            (f"/sandboxes/{ids[name]}/audit", f"{name}-box"),
            ("/host", "1 of 2"),
            ("/tokens", "needs the scope admin"),
            (f"/sandboxes/{ids[other]}/terminal", "No such sandbox"),
            (f"/sandboxes/{ids[other]}/audit", "No such sandbox"),
        ]:
            page.goto(f"{site.url}/#{path}")
            expect(page.get_by_role("main")).to_contain_text(text)
            expect(page.get_by_text("Loading…")).to_have_count(0)
            assert f"{other}-" not in page.content()
        expect(page.get_by_role("link", name="Tokens")).to_have_count(0)
    expect(row(site.page(), "ann/ann-box")).to_be_visible()


@pytest.mark.parametrize("ending", ["signing out", "revoking"])
def test_an_open_terminal_ends_with_its_session(site, expect, ending):
    site.create()
    page = site.page("/sandboxes/web/terminal", token=(token := site.host.tokens.create()))
    expect(screen(page)).to_contain_text("$")
    enter(page, "echo $((6 * 7))")
    expect(screen(page)).to_contain_text("42")
    (process,) = site.host.get("web").processes()
    headers = {"Authorization": f"Bearer {page.evaluate('localStorage[`qsbx.session`]')}"}
    url = f"{site.url}/v1/sandboxes/web/processes/{process.id}"
    with httpx.stream("GET", f"{url}/stream", headers=headers, timeout=60) as copied:
        if ending == "revoking":
            site.host.tokens.revoke(token.id)
        else:
            (second := page.context.new_page()).goto(site.url)
            press(second, "Sign out")
        with contextlib.suppress(httpx.RemoteProtocolError, httpx.ReadError):
            assert "PermissionDenied" in copied.read().decode().splitlines()[-1]
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert httpx.post(f"{url}/stdin", headers=headers, content="id\n").status_code == 401
    assert (token.id in [each.id for each in site.host.tokens.list()]) == (ending != "revoking")


def test_a_link_works_once_and_another_origin_can_do_nothing(site, expect):
    page, second = site.blank_page(), site.blank_page()
    page.goto(link := site.host.console_link())
    expect(page.get_by_role("heading", name="Sandboxes")).to_be_visible()
    assert "link" not in page.url and page.context.cookies() == []
    second.goto(link)
    expect(second.get_by_role("alert")).to_contain_text("has been used")
    before = page.evaluate("localStorage['qsbx.session']")
    page.goto(site.host.console_link())
    press(page, "Stay as I am")
    assert page.evaluate("localStorage['qsbx.session']") == before

    assert site.complaints == []
    with test_previews.site() as other:
        with page.expect_console_message(lambda said: "frame-ancestors" in said.text):
            page.goto(f"{other}/{site.url}/")
        post = "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'})"
        page.evaluate(post, f"{site.url}/v1/sandboxes")
    assert site.host.list() == []
    site.complaints.clear()


def test_every_view_fits_a_narrow_screen_and_a_keyboard_reaches_them(site, expect):
    site.create("a-long-name-for-a-sandbox-that-must-wrap-" + "x" * 20, labels={"k": "v" * 300})
    (info,) = site.host.list()
    page = site.page(viewport={"width": 360, "height": 700}, color_scheme="dark")
    for path in (*VIEWS, *(f"/sandboxes/{info.id}/{tab}" for tab in TABS), "/nothing"):
        page.goto(f"{site.url}/#{path}")
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        expect(page.get_by_text("Loading…")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    page.keyboard.press("Tab")
    expect(page.get_by_text("Skip to the content")).to_be_in_viewport()
    for _ in range(3):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Host", exact=True)).to_be_visible()
    expect(page.get_by_role("main")).to_be_focused()


def test_the_command_starts_a_server_and_prints_a_link(cached_home):
    with cli.new_user() as user:
        links = [user.run("console", "--no-open").strip() for _ in range(2)]
        url, secret = re.fullmatch(
            r"(http://127.0.0.1:\d+)/#/sign-in\?link=(\w+)", links[0]
        ).groups()
        assert links[1].startswith(url) and links[1] != links[0]
        assert "script-src 'self';" in httpx.get(url).headers["content-security-policy"]
        headers = {"Authorization": f"Bearer {secret}"}
        assert httpx.post(f"{url}/v1/session", headers=headers).status_code == 201

        (browser := user.folder / "browser").write_text('#!/bin/sh\ncat "${1#file://}" >opened')
        browser.chmod(0o755)
        link = user.run("console", BROWSER=str(browser), HOME=str(user.folder)).strip()
        assert link in (user.folder / "opened").read_text()


def test_the_focus_moves_before_the_next_key_can_come(site):
    # A key is a task of its own, so it cannot come between these promises.
    click = """async (element, event) => {
        element.focus();
        await new Promise((done) => {
            addEventListener(event, done, { once: true });
            element.click();
        });
        for (let turn = 0; turn < 10; turn++) await null;
        return document.activeElement.closest("dialog, main")?.localName;
    }"""
    page = site.page()
    assert page.get_by_role("link", name="Tokens").evaluate(click, "hashchange") == "main"
    assert page.get_by_role("button", name="New token").evaluate(click, "click") == "dialog"
