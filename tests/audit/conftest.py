import pytest


@pytest.fixture(autouse=True)
def no_real_syslog(monkeypatch):
    monkeypatch.delenv("QSBX_SYSLOG", raising=False)


@pytest.fixture
def root(tmp_path):
    """The audit folder of the home `tmp_path`."""
    return tmp_path / "audit"
