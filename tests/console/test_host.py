"""The views of the host."""

import re

import pytest

from tests.console.conftest import answer, open_site, press, row
from tests.replication.conftest import minio, store  # noqa: F401
from tests.support import oci

pytestmark = pytest.mark.slow


def test_capacity_volumes_and_tokens(site, expect):
    site.create().checkpoint("ready")
    page = site.page("/host")
    expect(page.get_by_role("region", name="Their memory")).to_contain_text("256 MiB")
    expect(row(page, "checkpoint")).to_be_visible()
    page.get_by_role("link", name="Replication").click()
    expect(page.get_by_text("This host has no replicated store")).to_be_visible()

    page.get_by_role("link", name="Storage").click()
    press(page, "New volume")
    answer(page, "Create", name="work", size="32M")
    expect(row(page, "work")).to_contain_text("32 MiB")
    for name in ("work", "ready"):
        press(row(page, name), "Delete")
        answer(page, "Delete")
    assert site.host.volumes.list() == site.host.checkpoints.list() == []

    page.get_by_role("link", name="Tokens").click()
    press(page, "New token")
    answer(page, "Create", name="ci", tenant="ann", sandboxes="3", allow="example.com")
    expect(page.locator(".secret")).to_have_text(re.compile("^qsbx_"))
    expect(row(page, "ann")).to_contain_text("0 of 3 sandboxes")
    press(row(page, "ann"), "Revoke")
    answer(page, "Revoke")
    assert [token.name for token in site.host.tokens.list()] == ["qsbx-console"]
    page.get_by_role("link", name="Audit log").click()
    page.get_by_label("Type or operation").fill("SignedIn")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)


@pytest.mark.timeout(900)
def test_images_are_imported_removed_and_built_with_progress(site, expect, tmp_path):
    page = site.page("/images")
    expect(row(page, "base")).to_be_visible()
    (archive := tmp_path / "app.tar").write_bytes(oci.docker_archive([oci.busybox_layer()]))
    page.locator("input[type=file]").set_input_files(archive)
    answer(page, "Import", name="team/app:1")
    press(row(page, "team/app:1"), "Delete")
    answer(page, "Delete")
    expect(row(page, "team/app:1")).to_have_count(0)
    press(page, "Build")
    answer(page, "Build")
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"Building the image base\s*\S"))

    # A page in the background would never hear that the work is done.
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.get_by_role("progressbar")).to_have_count(0)


@pytest.mark.timeout(600)
def test_the_stores_state_and_recovery(store, home, scratch, expect):  # noqa: F811
    with open_site(home) as site:
        site.create().persist()
    with open_site(scratch / "second") as site:
        page = site.page("/store")
        press(row(page, "web"), "Recover")
        expect(row(page, "web")).to_contain_text("this host")
        assert site.host.get("web").run("true").ok
        store.way.cut()
        expect(page.get_by_role("region", name="The store")).to_contain_text("down")
