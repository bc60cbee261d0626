"""Finding the gateway's credential in a request, and keeping it from the guest. No I/O."""

import hashlib
import hmac
import re
from collections.abc import Sequence

import attrs

from .._http import Headers, Refusal, bearer, values, without

NAME = "qsbx_token"
PREFIX = "qsbxgw_"
_NAME = NAME.encode()
_SECRET = re.compile(PREFIX.encode() + rb"[0-9a-f]{48}")
_SET_BY_GATEWAY = (b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-forwarded-proto")


@attrs.frozen
class Admitted:
    """A request as the guest is to get it, and the headers that are `added` to its response."""

    target: bytes
    headers: Headers
    added: Headers


def digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def admit(
    method: bytes,
    target: bytes,
    headers: Headers,
    origin: str,
    expected: str,
    embed: Sequence[str] = (),
) -> Admitted:
    """Check a request against the digest of its exposure's secret, or raise Refusal.

    A request does not reliably say whose frame it is for, so the browser enforces `embed`.
    """
    if values(headers, b"service-worker"):
        raise Refusal(403, "a service worker would see the URL's credential, so none is served")
    if (is_framed := _is_for_anothers_frame(method, headers)) and not embed:
        raise Refusal(403, "another origin's frame may show this only if `expose` has it in embed=")
    path, _, query = target.partition(b"?")
    in_query, query = _split_off(query, b"&")
    in_cookies, cookies = _split_off(b";".join(values(headers, b"cookie")), b";")
    target = path + b"?" + query if query else path

    def valid(offered: list[bytes]) -> bytes | None:
        return next((s for s in offered if hmac.compare_digest(digest(s), expected)), None)

    cookie: Headers = []
    if (secret := valid(in_query)) is not None:
        secure = b"; Secure" if origin.startswith("https:") else b""
        # A partitioned cookie is sent only within the site that was given the whole URL.
        reach = b"None; Secure; Partitioned" if is_framed else b"Lax" + secure
        text = b"%s=%s; Path=/; HttpOnly; SameSite=%s" % (_NAME, secret, reach)
        cookie = [(b"Set-Cookie", text)]
        # The guest's scripts could read the secret from a page's address.
        if method == b"GET" and _shows_a_page(headers):
            location = (b"Location", origin.encode() + target)
            raise Refusal(
                303, "signed in", [*cookie, location, (b"Referrer-Policy", b"no-referrer")]
            )
    elif valid([(bearer(headers) or "").encode("latin-1")]) is None:
        if valid(in_cookies) is None:
            challenge = [(b"WWW-Authenticate", b"Bearer")]
            raise Refusal(401, "use the whole URL that `expose` gave", challenge)
        if not is_framed and _comes_from_elsewhere(method, headers, origin):
            raise Refusal(403, "another site may not use this browser's access")
    kept = forwarded(without(headers, b"cookie"), origin)
    kept += [(b"Cookie", cookies.strip())] if cookies.strip() else []
    # Drop each header that holds any exposure's secret, such as Authorization or Referer.
    kept = [(key, value) for key, value in kept if not _SECRET.search(value)]
    ancestors = " ".join(["frame-ancestors 'self'", *embed]).encode()
    policy = [(b"Content-Security-Policy", ancestors)] if embed else []
    return Admitted(_SECRET.sub(b"", target), kept, cookie + policy)


def forwarded(headers: Headers, origin: str) -> Headers:
    """Return a request's headers with the gateway's own word on where it was sent."""
    scheme, _, host = origin.encode().partition(b"://")
    ours = [(b"X-Forwarded-Proto", scheme), (b"X-Forwarded-Host", host)]
    return without(headers, *_SET_BY_GATEWAY) + ours


def confine_cookies(headers: Headers) -> Headers:
    """Return a response's headers with no cookie for other hosts, or in the gateway's name."""
    confined = []
    for key, value in headers:
        if key.lower() == b"set-cookie":
            first, *attributes = value.split(b";")
            if first.lstrip(b"= \t").startswith(_NAME):
                continue
            own = (each for each in attributes if not each.strip().lower().startswith(b"domain"))
            value = b";".join([first, *own]).strip()
        confined.append((key, value))
    return confined


def _split_off(text: bytes, separator: bytes) -> tuple[list[bytes], bytes]:
    """Return the values under the gateway's name, and the rest exactly as it was."""
    ours, others = [], []
    for part in text.split(separator):
        key, _, value = part.strip().partition(b"=")
        if key == _NAME:
            ours.append(value)
        else:
            others.append(part)
    return ours, separator.join(others)


def _shows_a_page(headers: Headers) -> bool:
    accepted = b",".join(values(headers, b"accept"))
    return b"navigate" in values(headers, b"sec-fetch-mode") or b"text/html" in accepted


def _is_for_anothers_frame(method: bytes, headers: Headers) -> bool:
    is_frame = values(headers, b"sec-fetch-dest") in ([b"iframe"], [b"frame"])
    is_anothers = values(headers, b"sec-fetch-site") in ([b"same-site"], [b"cross-site"])
    return method == b"GET" and is_frame and is_anothers


def _comes_from_elsewhere(method: bytes, headers: Headers, origin: str) -> bool:
    """Sandboxes under one domain are one site to a browser, so SameSite does not separate them."""
    if any(value.decode("latin-1").lower() != origin for value in values(headers, b"origin")):
        return True
    follows_link = method == b"GET" and values(headers, b"sec-fetch-dest") == [b"document"]
    sites = set(values(headers, b"sec-fetch-site"))
    return bool(sites & {b"same-site", b"cross-site"}) and not follows_link
