from tests.replication.conftest import minio, store

__all__ = ["minio", "store"]
