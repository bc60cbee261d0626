import pytest

from tests.support.cli import new_user


@pytest.fixture
def user(cached_home):
    """Someone whose home has the image and the templates."""
    with new_user() as made:
        yield made


@pytest.fixture
def newcomer():
    """Someone whose home does not exist yet."""
    with new_user(stocked=False) as made:
        yield made
