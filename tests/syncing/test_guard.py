"""What a hostile guest cannot do by write-back."""

import os
import shutil

import pytest

from qsbx._api.syncing import guard, ignoring
from tests.support.folders import describe, fill, git, texts

_SCRIPT = "#!/bin/sh\n"


@pytest.mark.parametrize(
    "path",
    [
        *(".git/hooks/pre-commit", ".git/config", "new/.git", "new/.git/config", "a/.GIT/config"),
        *(
            "a/.git ./config",
            "a/GIT~1/config",
            "a/.g\u200cit/config",
            "a/.git::$INDEX_ALLOCATION/x",
        ),
    ],
)
async def test_nothing_in_a_git_folder_comes_home(ours, theirs, paired, path):
    git(ours, "init")
    pair, before = await paired(), texts(ours / ".git")
    fill(theirs, {path: "[core]\nfsmonitor = evil"})
    await pair.merge(path, "")
    assert texts(ours) == {} and texts(ours / ".git") == before
    assert not os.path.lexists(ours / "new/.git")


async def test_no_bare_repository_is_planted_or_changed(ours, theirs, paired):
    git(ours, "init", "--bare", "fixture")
    pair = await paired()
    git(theirs, "init", "--bare", "planted")
    fill(theirs, {"fixture/config": "evil", "other/HEAD": "a" * 40, "notes/HEAD": "a heading"})
    (theirs / "HEAD").symlink_to("refs/heads/main")
    await pair.merge()
    assert set(pair.reasons()) == {"planted/HEAD", "fixture/config", "other/HEAD", "HEAD"}
    assert git(ours / "planted", "rev-parse", "--is-bare-repository") == ""
    assert texts(ours)["notes/HEAD"] == "a heading" and "evil" not in texts(ours).values()


@pytest.mark.parametrize("within", ["", "vendor/lib"])
@pytest.mark.parametrize(
    ("setting", "files", "path"),
    [
        (("core.hooksPath", "tools/hooks"), {}, "tools/hooks/pre-commit"),
        (("core.hooksPath", "tools/hooks"), {}, "Tools/HOOKS/pre-commit"),
        (("core.hooksPath", ".husky/_"), {".husky/_/pre-commit": ""}, ".husky/pre-commit"),
        (("include.path", "../shared.config"), {}, "shared.config"),
        (("includeIf.onbranch:x.path", "../later.config"), {}, "later.config"),
        (("filter.x.clean", "python3 tools/clean.py %f"), {"tools/clean.py": ""}, "tools/clean.py"),
        (("core.fsmonitor", "./watch"), {}, "watch"),
        ((), {".git/hooks/pre-push": "for f in hooks.d/*.sh; do sh $f; done"}, "hooks.d/a.sh"),
        ((), {".git/hooks/pre-push": "[ -f ci/local ] && . ci/local"}, "ci/local"),
        ((), {".git/hooks/pre-push": _SCRIPT}, ".pre-commit-config.yaml"),
        ((), {".git/hooks/pre-push": 'exec "$(dirname $0)/../../lint"', "lint": ""}, "lint"),
        ((), {".git/hooks/pre-push": "$TOP/ci/lint src", "ci/lint": ""}, "ci/lint"),
    ],
)
async def test_what_git_would_run_stays_in_the_guest(
    ours, theirs, paired, within, setting, files, path
):
    git(top := fill(ours / within, {"src/main": "old"}), "init")
    git(fill(top, files), "config", *setting)
    pair = await paired()
    fill(theirs / within, {path: "evil", "src/main": "new"})
    await pair.merge()
    assert "evil" not in texts(ours).values() and texts(top)["src/main"] == "new"
    (reason,) = pair.reasons().values()
    assert "git would run it" in reason


async def test_no_link_leads_git_to_the_guests_files(ours, theirs, paired):
    git(fill(ours, {"scripts/hook": _SCRIPT}), "init")
    git(ours, "config", "include.path", "../settings/git")
    (ours / ".git/hooks/pre-commit").symlink_to("../../scripts/hook")
    pair = await paired()
    fill(theirs, {"scripts/hook": "evil", "mine/git": ""})
    (theirs / "settings").symlink_to("mine")
    await pair.merge()
    assert set(pair.reasons()) == {"scripts/hook", "settings"}
    assert texts(ours) == {"scripts/hook": _SCRIPT, "mine/git": ""}


async def test_no_link_leads_outside(ours, theirs, paired, tmp_path):
    fill(tmp_path, {"outside/secret": "secret"})
    (ours / "users").symlink_to("../outside")
    pair = await paired()
    harmless = {"d/up": "..", "d/beside": "../file", "dangling": "nothing/there"}
    leading_out = {"absolute": str(ours), "parent": "..", "d/far": "../../outside"}
    leading_out |= {"chain": "d/up/..", "through": "users/secret", "hooks": ".git/hooks"}
    (theirs / "d").mkdir()
    for path, target in (harmless | leading_out).items():
        (theirs / path).symlink_to(target)
    await pair.merge()
    assert set(texts(ours)) == {"users", *harmless} and set(pair.reasons()) == set(leading_out)


async def test_no_link_of_the_users_is_followed(ours, theirs, paired, tmp_path):
    outside = fill(tmp_path / "outside", {"secret": "secret"})
    (ours / "link").symlink_to(outside)
    pair = await paired()
    await pair.merge("link/secret")
    (theirs / "link").unlink()
    fill(theirs, {"link/planted": "x"})
    await pair.merge("link/planted")
    assert texts(outside) == {"secret": "secret"} and texts(theirs) == {"link/planted": "x"}


@pytest.mark.parametrize(
    "files",
    [
        {".gitignore": ""},
        {".gitignore": None},
        {".gitignore": ".env\n!/app/.env"},
        {"app/.gitignore": "!*"},
    ],
)
async def test_a_guest_cannot_uncover_what_the_host_ignores(ours, theirs, paired, files):
    before = describe(fill(ours, {".gitignore": ".env", "app/.env": "secret"}))
    pair = await paired()
    for path, text in files.items():
        (theirs / path).unlink() if text is None else fill(theirs, files)
    await pair.merge("", "app/.env")
    await pair.merge("", *pair.ignored.uncover())
    assert describe(ours) == before and "secret" not in texts(theirs).values()
    assert "'app/.env' being ignored" in pair.reasons()[path]


async def test_nor_what_the_host_makes_later(ours, theirs, paired):
    fill(ours, {".gitignore": "*.key"})
    pair = await paired()
    fill(theirs, {".gitignore": "*.log", "guests.key": ""})
    await pair.merge()
    fill(ours, {"hosts.key": ""})
    await pair.merge("", *pair.ignored.uncover())
    assert set(texts(theirs)) == set(texts(ours)) - {"hosts.key"} == {".gitignore", "guests.key"}


async def test_a_guests_patterns_leave_room_for_the_users(ours, theirs, paired, monkeypatch):
    monkeypatch.setattr(ignoring, "MAX_IGNORED_LINES", 100)
    pair = await paired()
    fill(theirs, {f"{n}/.gitignore": "x\n" * 20 for n in range(6)})
    await pair.merge()
    assert len(texts(ours)) == 2 and len(pair.reasons()) == 4


async def test_a_guests_patterns_hold_for_what_comes_with_them(ours, theirs, paired):
    pair = await paired()
    fill(theirs, {"app/.gitignore": "node_modules\n!keep", "app/node_modules/x": "", "app/a": ""})
    await pair.merge()
    assert set(texts(ours)) == {"app/.gitignore", "app/a"}


async def test_what_comes_home_is_bounded(ours, theirs, paired, monkeypatch):
    pair = await paired(max_size=100 * 4096)
    fill(theirs, {"huge": "", **{f"many/{n}": "" for n in range(150)}})
    os.truncate(theirs / "huge", 1 << 40)
    await pair.merge()
    assert len(describe(ours)) == 100 and "more than max_size" in pair.reasons()["huge"]
    shutil.rmtree(theirs / "many")
    await pair.merge()
    fill(theirs, {"fits": "x"})
    await pair.merge()
    monkeypatch.setattr(guard, "MIN_FREE", shutil.disk_usage(ours).total)
    fill(theirs, {"one more": "", "fits": "y"})
    await pair.merge()
    assert texts(ours) == {"fits": "y"} and "nearly full" in pair.reasons()["one more"]
