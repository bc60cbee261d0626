"""Objects under one prefix of an S3 bucket."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import obstore
from obstore import exceptions
from obstore.store import S3Store

from .._model.errors import InvalidOption, StoreUnavailable

_CONNECT_SECONDS, _SMALL_SECONDS, _BULK_SECONDS = 3, 15, 120
_SMALL = 64 << 10
_CONFLICTS = 5


class Listed(NamedTuple):
    """`at` is by the store's clock."""

    etag: str
    at: float
    size: int


class Bucket:
    def __init__(self, url: str) -> None:
        def client(seconds: int) -> S3Store:
            options: Any = {
                "allow_http": True,  # Only an endpoint that says so is plain.
                "connect_timeout": timedelta(seconds=_CONNECT_SECONDS),
                "timeout": timedelta(seconds=seconds),
            }
            if bundle := os.environ.get("AWS_CA_BUNDLE"):
                with open(bundle, "rb") as file:
                    options["root_certificate"] = file.read()
            retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=seconds)}
            return S3Store.from_url(url, client_options=options, retry_config=retries)

        self.url = url
        try:
            self._small, self._bulk = client(_SMALL_SECONDS), client(_BULK_SECONDS)
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise InvalidOption(f"cannot use the store {url}: {_cause(error)}") from None

    def get(self, key: str, *, is_large: bool = False) -> tuple[bytes, str] | None:
        """Return an object and its etag, or None if there is none."""
        with self._errors(), contextlib.suppress(FileNotFoundError):
            found = obstore.get(self._bulk if is_large else self._small, key)
            etag = found.meta["e_tag"] or ""
            return bytes(found.bytes()), etag
        return None

    def has(self, key: str) -> bool:
        with self._errors(), contextlib.suppress(FileNotFoundError):
            return bool(obstore.head(self._small, key))
        return False

    def put(self, key: str, data: bytes) -> None:
        with self._errors():
            obstore.put(self._client_for(data), key, data, use_multipart=False)

    def swap(self, key: str, data: bytes, etag: str | None) -> bool:
        """Write an object if it still has `etag`, or with None if there is none.

        A refusal is checked by reading. It may be of a repeat, after a reply was lost, and S3 also
        refuses a new object while another request for its key is under way.
        """
        mode: Any = "create" if etag is None else {"e_tag": etag}
        refusals = (exceptions.PreconditionError, exceptions.AlreadyExistsError)
        for _ in range(_CONFLICTS):
            with self._errors(), contextlib.suppress(*refusals):
                obstore.put(self._client_for(data), key, data, mode=mode, use_multipart=False)
                return True
            if (found := self.get(key, is_large=len(data) > _SMALL)) or etag is not None:
                return found is not None and found[0] == data
        raise StoreUnavailable(f"the store {self.url} neither has {key} nor takes it")

    def list(self, prefix: str) -> dict[str, Listed]:
        with self._errors():
            return {
                each["path"]: Listed(
                    each["e_tag"] or "", each["last_modified"].timestamp(), each["size"]
                )
                for page in obstore.list(self._small, prefix, chunk_size=1000)
                for each in page
            }

    def delete(self, keys: Sequence[str]) -> None:
        with self._errors():
            if keys:
                obstore.delete(self._bulk, list(keys))

    def _client_for(self, data: bytes) -> S3Store:
        return self._bulk if len(data) > _SMALL else self._small

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            raise StoreUnavailable(
                f"the store {self.url} cannot be used: {_cause(error)}",
                hint="check that it runs and has that bucket, and the AWS_* variables",
            ) from None


def _cause(error: Exception) -> str:
    """Return the server's own words, or else the first line, without what differs each time."""
    if said := re.search(r"<Message>([^<]{1,300})</Message>", text := str(error)):
        return said[1]
    return re.sub(r"Error performing .* - ", "", text.partition("\n")[0])[:300]
