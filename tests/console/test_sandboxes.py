"""The views of sandboxes, on real guests."""

import re

import pytest

from tests.console.conftest import answer, enter, press, row, screen
from tests.support import cli, servers
from tests.support.commands import noise

pytestmark = pytest.mark.slow


def test_the_list_makes_finds_and_changes_sandboxes(site, expect):
    page = site.page()
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    page.get_by_role("link", name="New sandbox").click()
    page.get_by_label("Name").fill("made")
    page.get_by_label("Memory").fill("lots")
    page.get_by_label("Labels").fill("team = red\r\n\r\n")
    press(page, "Create")
    expect(page.get_by_role("alert")).to_contain_text("lots")
    page.get_by_label("Memory").fill("256M")
    press(page, "Create")
    expect(page.get_by_role("heading", name="made")).to_be_visible()
    assert site.host.get("made").info().labels == {"team": "red"}

    page.get_by_role("link", name="Sandboxes").click()
    site.create("other"), site.create("spared", labels={"team": "blue"})
    expect(row(page, "spared")).to_contain_text(re.compile(r"running.*\d%.*MiB / 256 MiB"))
    page.get_by_label("Select all that match").check()
    page.get_by_label("Search").fill("TEAM=")
    press(page, "Sleep")
    press(page, "asleep 2")
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(2)
    page.get_by_label("Select made").check()
    press(page, "Destroy")
    page.keyboard.press("Enter")  # The focus is on Cancel.
    press(page, "Destroy")
    answer(page, "Destroy")
    expect(row(page, "made")).to_have_count(0)
    assert {x.name: x.state for x in site.host.list()} == {"other": "running", "spared": "asleep"}


def test_looking_wakes_nothing_and_the_charts_follow_a_wake(site, expect):
    (sb := site.create(labels={"odd": "a\nb=c"})).sleep()
    page = site.page("/sandboxes/web")
    for tab, text in [
        ("Ports", "No port is exposed"),
        ("Network", "It has not tried"),
        ("Checkpoints", "Take a checkpoint"),
        ("Audit", "state=asleep"),
        ("Overview", "Processes show while it runs"),
    ]:
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page.get_by_role("main")).to_contain_text(text)
    states = [entry.data["state"] for entry in site.host.audit.read(sb.id, types="StateChanged")]
    assert states[-1] == "asleep" and states.count("asleep") == 1
    press(page, "Wake")
    for chart, text in (("CPU", r"\d%"), ("Memory", r"\d MiB"), ("Wake latency", r"\d m?s")):
        expect(page.get_by_role("region", name=chart).locator("strong")).to_have_text(
            re.compile(text)
        )
    expect(page.get_by_role("region", name="Wake latency").locator("rect")).to_have_count(2)
    press(page, "Settings")
    answer(page, "Save", ttl="3h", labels="a=b")
    expect(page.get_by_role("region", name="Details")).to_contain_text(
        re.compile("in 3 h.*a=b", re.S)
    )
    assert sb.info().labels == {"odd": "a\nb=c", "a": "b"}
    press(page, "Stop")
    answer(page, "Stop")
    page.get_by_role("link", name="Files").click()
    expect(page.get_by_text("The sandbox has stopped")).to_be_visible()
    sb.destroy()
    page.get_by_role("link", name="Look for its audit log").click()
    expect(page.get_by_role("main")).to_contain_text("state=destroyed")


def test_a_terminal_outlasts_a_reload_a_sleep_and_its_server(site, expect):
    sb = site.create()
    page = site.page("/sandboxes/web/terminal")
    expect(screen(page)).to_contain_text("$")
    enter(page, "x=6; printf '\\e[6n'; read -sdR; echo é$((x * 7))")
    expect(screen(page)).to_contain_text("é42")
    page.reload()
    expect(screen(page)).to_contain_text("é42")
    enter(page, "echo reloaded$x")  # The old query is not answered into this line.
    expect(screen(page)).to_contain_text("reloaded6")
    press(page, "Sleep")
    expect(page.get_by_text("Type to wake it")).to_be_visible()
    enter(page, "echo woken$x")
    expect(screen(page)).to_contain_text("woken6")

    site.stop()
    expect(page.get_by_role("alert")).to_contain_text("Reconnecting")
    site.start()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.get_by_text("It goes on when you leave")).to_be_visible()
    enter(page, "echo restarted$x")
    expect(screen(page)).to_contain_text("restarted6")
    assert screen(page).inner_text().count("woken6") == 1 and len(sb.processes()) == 1
    page.set_viewport_size({"width": 500, "height": 700})
    enter(page, "until [ $(stty size | cut -d' ' -f2) -lt 70 ]; do sleep .2; done; echo narrow$x")
    expect(screen(page)).to_contain_text("narrow6")
    page.keyboard.press("F6")
    expect(page.get_by_role("link", name="Terminal")).to_be_focused()
    enter(page, "exit 3")
    expect(page.get_by_text("It ended with status 3")).to_be_visible()
    press(page, "New shell")
    expect(screen(page)).not_to_contain_text("narrow6")


def test_files_are_browsed_edited_uploaded_and_downloaded(site, expect, tmp_path):
    sb = site.create()
    sb.files.write("src/run me#1.sh", "\ufeffone\r\ntwo\r\n", mode=0o755)
    page = site.page("/sandboxes/web/files")
    page.get_by_role("link", name="src/").click()
    page.get_by_role("link", name="run me#1.sh").click()
    page.get_by_label("Contents").press("Control+End")
    page.keyboard.type("three\n")
    press(page, "Save")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert sb.files.read_bytes("src/run me#1.sh") == "\ufeffone\r\ntwo\r\nthree\r\n".encode()
    assert sb.files.stat("src/run me#1.sh").mode == 0o755

    page.get_by_label("Contents").fill("mine")
    sb.files.write("src/run me#1.sh", "the agent's")
    page.get_by_role("link", name="src", exact=True).click()
    page.get_by_role("link", name="run me#1.sh").click()
    press(page, "Save")
    expect(page.get_by_role("dialog")).to_contain_text("has changed in the sandbox")
    assert sb.files.read_text("src/run me#1.sh") == "the agent's"
    answer(page, "Overwrite")
    assert sb.files.read_text("src/run me#1.sh") == "mine"
    page.get_by_label("Contents").fill("rescued")
    sb.files.remove("src/run me#1.sh")
    page.get_by_role("link", name="src", exact=True).click()
    expect(page.get_by_text("This folder is empty")).to_be_visible()
    page.go_back()
    press(page, "Save")
    answer(page, "Overwrite")
    assert sb.files.read_text("src/run me#1.sh") == "rescued"

    page.get_by_role("link", name="src", exact=True).click()
    (local := tmp_path / "data.bin").write_bytes(data := noise(5 << 20))
    expect(row(page, "run me")).to_be_visible()
    page.locator("input[type=file]").set_input_files(local)
    expect(row(page, "data.bin")).to_contain_text("5 MiB")
    page.locator("input[type=file]").set_input_files(local)
    answer(page, "Replace")
    press(row(page, "run me"), "Rename")
    page.get_by_role("textbox", name="Name").fill("data.bin")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("That name is taken")
    answer(page, "Rename", name="old")
    press(row(page, "old"), "Delete")
    answer(page, "Delete")
    assert [each.name for each in sb.files.list("src")] == ["data.bin"]
    page.get_by_role("link", name="data.bin").click()
    with page.expect_download() as download:
        press(page, "Download")
    assert download.value.path().read_bytes() == data
    page.goto(f"{site.url}/#/sandboxes/web/files?path=/root")
    expect(page.get_by_role("alert")).to_contain_text("Permission denied")


def test_a_job_is_run_followed_and_killed(site, expect):
    sb = site.create()
    page = site.page("/sandboxes/web/jobs")
    expect(page.get_by_text("No jobs")).to_be_visible()
    press(page, "Run a job")
    command = "echo out; echo err >&2; until [ -e go ]; do sleep .2; done; echo later; sleep 999"
    answer(page, "Run", command=command, name="build")
    expect(screen(page)).to_contain_text(re.compile("(?=.*out)(?=.*err)"))
    sb.files.write("go", "")
    expect(screen(page)).to_contain_text("later")
    press(page, "Kill")
    answer(page, "Kill")
    expect(row(page, "build")).to_contain_text("exit 137")


def test_a_port_is_previewed_in_an_origin_of_its_own(site, expect):
    sb = site.create()
    spy = "try { x = parent.localStorage.length } catch { x = 'refused' }"
    sb.files.write("index.html", f"<h1></h1><script>{spy}; document.body.append(x)</script>")
    sb.spawn("python3 -m http.server 8000")
    sb.wait_for_port(8000)
    page = site.page("/sandboxes/web/ports")
    press(page, "Expose a port")
    answer(page, "Expose", port="8000")
    expect(page.get_by_role("link", name="qsbx_token=")).to_be_visible()
    press(page, "Preview")
    expect(page.frame_locator("iframe").locator("body")).to_contain_text(
        "refused", use_inner_text=True
    )
    press(page, "Close")
    expect(page.locator("tbody tr")).to_have_count(1)
    cli.until(lambda: len(sb.exposures()) == 1)
    expect(page.locator("tbody tr")).to_have_count(1)
    press(page, "Revoke")
    answer(page, "Revoke")
    assert sb.exposures() == []


def test_a_denial_shows_and_can_be_allowed(site, expect):
    with servers.web() as web:
        sb = site.create(extra_hosts={"mirror.test": "127.0.0.1"})
        fetch = f"curl -s http://mirror.test:{web.port}/"
        assert not sb.run(fetch).ok
        page = site.page("/sandboxes/web/network")
        row(page, "denied").first.get_by_role("button").click()
        answer(page, "Save")
        assert sb.run(fetch).stdout == "hello"
    expect(row(page, f"mirror.test:{web.port}").first).to_contain_text("allowed")
    page.get_by_role("link", name="Audit", exact=True).click()
    expect(row(page, "curl -s").first).to_be_visible()
    page.get_by_label("Only refusals").check()
    expect(row(page, "curl -s")).to_have_count(0)
    expect(row(page, "mirror.test").first).to_be_visible()


def test_the_tree_restores_and_forks(site, expect):
    (sb := site.create()).files.write("file", "early")
    page = site.page("/sandboxes/web/checkpoints")
    press(page, "Take a checkpoint")
    answer(page, "Take checkpoint", name="ready")
    sb.files.write("file", "late")
    for parent, child in (("web", "twin"), ("ready", "clone")):
        press(page.get_by_role("group", name=parent), "Fork")
        answer(page, "Fork", name=child)
    press(page.get_by_role("group", name="ready"), "Restore")
    answer(page, "Restore")
    texts = [site.host.get(name).files.read_text("file") for name in ("web", "twin", "clone")]
    assert texts == ["early", "late", "early"]
    page.get_by_role("link", name="clone").click()
    expect(page.get_by_role("heading", name="clone")).to_be_visible()
    for depth, names in ((1, ["web"]), (2, ["ready", "twin"]), (3, ["clone"])):
        expect(
            page.locator(".tree" + " > li > ul" * (depth - 1) + " > li > .node > :first-child")
        ).to_have_text(names)
