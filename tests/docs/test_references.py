"""What the docs point to exists."""

import re

import pytest

import qsbx
from scripts import generate_reference

from . import blocks


def test_the_reference_is_up_to_date_and_has_every_option():
    assert generate_reference.PATH.read_text() == generate_reference.generate()
    assert (
        generate_reference.described_options().keys() == qsbx.SandboxOptions.__annotations__.keys()
    )


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", blocks.FENCED.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page", [*blocks.PAGES, blocks.ROOT / "CHANGELOG.md"], ids=lambda p: p.name
)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_each_page_is_in_the_readme_and_each_that_the_source_names_exists():
    pages = {f"docs/{page.name}" for page in blocks.PAGES[1:]}
    assert set(re.findall(r"docs/[\w-]+\.md", blocks.PAGES[0].read_text())) == pages
    for folder in ("qsbx", "guest-agent", "images", "bench", "deploy", "examples", "scripts"):
        for path in (blocks.ROOT / folder).rglob("*"):
            if path.suffix in (".py", ".sh", ".service"):
                assert set(re.findall(r"docs/[\w-]+\.md", path.read_text())) <= pages, path


def test_each_test_that_holds_a_rule_exists():
    named = set(re.findall(r"`(test_\w+)`", (blocks.ROOT / "docs/security.md").read_text()))
    source = "".join(path.read_text() for path in blocks.ROOT.glob("tests/**/test_*.py"))
    assert len(named) == 10
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()
