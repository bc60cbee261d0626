from tests.images.conftest import cached_data, data, own_images  # noqa: F401
