"""Bases and changed pages, with a RAM that is only an array."""

import hypothesis
import pytest
from hypothesis import strategies as st

import qsbx
from qsbx._store import files, memory
from qsbx._store.folders import Folder

MiB, PAGE = 1 << 20, 4096
SIZE = 3 * MiB

writes = st.lists(
    st.tuples(st.integers(0, SIZE // PAGE - 1), st.integers(1, 400), st.sampled_from(b"\0ab")),
    max_size=6,
)


class Ram:
    def __init__(self, content=bytes(SIZE)):
        self.size, self.data, self.pages = SIZE, bytearray(content), set()

    def fill(self, drawn):
        for first, count, byte in drawn:
            for page in range(first, min(first + count, SIZE // PAGE)):
                self.write(
                    (bytes([byte]) + (b"%d" % page if byte else b"")).ljust(PAGE, b"\0"),
                    page * PAGE,
                )
        return self

    def changed(self):
        runs = []
        for page in sorted(self.pages):
            if page - 1 in self.pages:
                runs[-1] = (runs[-1][0], runs[-1][1] + PAGE)
            else:
                runs.append((page * PAGE, PAGE))
        return runs

    def read_into(self, buffer, offset):
        buffer[:] = self.data[offset : offset + len(buffer)]

    def write(self, data, offset):
        assert offset + len(data) <= SIZE
        self.data[offset : offset + len(data)] = data
        self.pages.update(range(offset // PAGE, (offset + len(data)) // PAGE))


def loaded(folder, base, changes):
    folder.verify(filter(None, [base, changes]))
    ram = Ram(folder.read_bytes(base))
    if changes is not None:
        memory.unpack(folder, changes, ram)
    return ram


@hypothesis.given(st.lists(writes, min_size=1, max_size=4), st.sampled_from([0, MiB, SIZE]))
@hypothesis.settings(max_examples=30)
def test_what_was_saved_is_loaded_and_stays_so(tmp_path_factory, rounds, limit):
    folder, ram, base, kept = Folder(tmp_path_factory.mktemp("memory")), Ram(), None, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "SHARED_LIMIT", limit)
        for drawn in rounds:
            base, changes = memory.save(ram.fill(drawn), folder, base)
            kept.append((base, changes, bytes(ram.data)))
            ram = loaded(folder, base, changes)
    for base, changes, content in kept:
        assert loaded(folder, base, changes).data == content


def test_zeros_take_no_room_in_a_first_base(tmp_path):
    folder, ram = Folder(tmp_path), Ram().fill([(0, SIZE // PAGE, 0), (300, 1, 97)])
    assert folder.allocated([memory.save(ram, folder, None)[0]]) <= 2 * files.BLOCK


def test_a_failure_in_one_thread_of_a_merge_is_raised(tmp_path):
    class Failing(Ram):
        def read_into(self, buffer, offset):
            if offset >= 2 * MiB:
                raise OSError("gone")

    memory.new_base(folder := Folder(tmp_path), "memory-0", SIZE)
    with pytest.raises(OSError, match="gone"):
        memory.merge(Failing(), [(0, SIZE)], folder, "memory-0", lambda: None, False)


def packed(*runs, data):
    numbers = [len(runs), *(number for run in runs for number in run)]
    return b"".join(number.to_bytes(8) for number in numbers) + data


@pytest.mark.parametrize(
    "content",
    [
        b"",
        (1 << 60).to_bytes(8),
        packed((0, PAGE), data=b"short"),
        packed((0, PAGE), data=bytes(PAGE + 1)),
        packed((SIZE - 1, PAGE), data=bytes(PAGE)),
        packed((2**64 - 1, PAGE), data=bytes(PAGE)),
    ],
    ids=["empty", "count", "short", "long", "across-the-end", "wrapping"],
)
def test_pages_from_an_archive_cannot_reach_outside_the_ram(tmp_path, content):
    (tmp_path / "pages-0").write_bytes(content)
    with pytest.raises(qsbx.StorageError, match="is damaged"):
        memory.unpack(Folder(tmp_path), "pages-0", ram := Ram())
    assert not ram.pages
