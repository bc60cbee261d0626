"""What a sync leaves out, with git as the judge."""

import random
import shutil

import pytest

import qsbx
from qsbx._api.patterns import Patterns
from tests.support.folders import fill, git, texts

_STEPS = (
    "a",
    "b",
    "ab",
    "*",
    "**",
    "a*",
    "*.o",
    "?",
    "[a-b]",
    "[!a]",
    "[^b]*",
    "\\a",
    "[[:digit:]]",
)
_STEPS += ("a b", "a\\ ", "a ", "#a", "\\#a", "[", "x.o", "\\*", "***")
_NAMES = ("a", "b", "ab", "x.o", "1", "a b", "a ", "#a", "*")


def random_lines(chance):
    for _ in range(chance.randint(0, 5)):
        body = "/".join(chance.choices(_STEPS, k=chance.choice([1, 1, 1, 2, 2, 3])))
        yield (
            chance.choice(["", "", "!"])
            + chance.choice(["", "", "/"])
            + body
            + chance.choice(["", "", "/"])
        )


@pytest.mark.parametrize("seed", range(40))
async def test_the_files_that_arrive_are_those_that_git_would_add(ours, theirs, paired, seed):
    chance, folders = random.Random(seed), [ours]
    git(ours, "init")
    for _ in range(60):
        if not (path := chance.choice(folders) / chance.choice(_NAMES)).exists():
            folders += [path] if (is_folder := chance.random() < 0.35) else []
            path.mkdir() if is_folder else path.touch()
    for file in [each / ".gitignore" for each in folders[:4]] + [ours / ".git/info/exclude"]:
        file.write_text("\n".join(random_lines(chance)))
    await paired()
    wanted = git(ours, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    assert sorted(texts(theirs)) == sorted(wanted)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_gitignore_holds_however_it_was_saved(ours, theirs, paired, encoding):
    fill(ours, {".env": "secret", "out/x": "", "kept": ""})
    (ours / ".gitignore").write_bytes(".env\r\n\r\nout/\r\n".encode(encoding))
    await paired()
    assert set(texts(theirs)) == {".gitignore", "kept"}


async def test_exclude_overrules_the_files_and_never_lets_git_in(ours, theirs, paired):
    fill(ours, {".gitignore": "*.lock", "a.lock": "", "b.lock": "", "big": "", ".git/config": ""})
    await paired(exclude=["!a.lock", "/big", "!.git"])
    assert {path.name for path in theirs.iterdir()} == {".gitignore", "a.lock"}


@pytest.mark.parametrize(("top", "arrive"), [("app", {"main"}), ("build", {"main", ".env", "own"})])
async def test_a_repositorys_patterns_hold_in_its_folders_but_the_ignored(
    ours, theirs, paired, top, arrive
):
    git(ours, "init")
    fill(ours, {".gitignore": ".env\nbuild/", "../xdg/git/ignore": "own"})
    await paired(fill(ours / top, {"main": "", ".env": "", "own": ""}))
    assert set(texts(theirs)) == arrive


async def test_a_gitignore_that_is_gone_for_a_moment_gives_nothing_away(ours, theirs, paired):
    fill(ours, {".gitignore": ".env", ".env": "secret"})
    pair = await paired()
    (ours / ".gitignore").unlink()
    await pair.merge()
    assert texts(theirs) == {}
    await pair.merge(*pair.ignored.uncover())
    assert texts(theirs) == {".env": "secret"}


async def test_a_folder_that_the_host_removes_brings_no_ignored_file_home(ours, theirs, paired):
    fill(ours, {"pkg/.gitignore": "node_modules", "pkg/a": ""})
    pair = await paired()
    fill(theirs, {"pkg/node_modules/x": ""})
    shutil.rmtree(ours / "pkg")
    await pair.merge()
    await pair.merge("", *pair.ignored.uncover())
    assert list(ours.iterdir()) == [] and set(texts(theirs)) == {"pkg/node_modules/x"}


async def test_patterns_hold_that_are_added_above_or_in_a_repository_within(ours, theirs, paired):
    git(ours, "init")
    git(fill(ours / "app/lib", {"own": "", "kept": ""}), "init")
    fill(ours, {"app/lib/.git/info/exclude": "own"})
    pair = await paired(ours / "app")
    fill(ours, {".gitignore": ".env", "app/.env": ""})
    await pair.merge()
    assert set(texts(theirs)) == {"lib/kept"}


def test_no_pattern_takes_long_to_match():
    patterns = Patterns(
        ["*a" * 100 + "b", "**/a*/" * 50 + "b", "[" * 200_000, "a" + " " * 5000 + "\\"]
    )
    assert patterns.verdict(["a" * 255] * 100, False) is None


@pytest.mark.parametrize("line", ["a\\", "[a", "!"])
def test_a_malformed_pattern_in_exclude_is_refused(line):
    with pytest.raises(qsbx.InvalidOption, match="malformed"):
        Patterns([line], strict=True)
