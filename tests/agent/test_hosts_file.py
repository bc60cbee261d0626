"""What renaming a guest does to its /etc/hosts."""

import pytest

from qsbx_agent.system import hosts_file

LOCAL = "127.0.0.1 localhost\n::1 localhost\n"


def test_only_the_guests_own_name_is_replaced():
    kept = "127.0.0.1 localhost\r\n\n127.0.1.10 old\n127.0.1.1 mine\n10.0.0.1\tcache # old\n"
    own = "127.0.1.1\t{} old.test alias\n"
    assert hosts_file(own.format("old") + kept, "old", "new") == own.format("new") + kept


@pytest.mark.parametrize("text", ["", "# localhost is not here\n", "10.0.0.1 db\n"])
def test_a_file_without_the_local_names_gains_them_once(text):
    assert (whole := hosts_file(text, "", "new")) == f"{text}{LOCAL}127.0.1.1 new\n"
    assert hosts_file(whole, "new", "new") == whole
