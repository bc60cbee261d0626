import base64

import qsbx
from tests.support import servers
from tests.support.guests import output
from tests.support.network import PUBLIC, curl, recording, why_not

LOGIN = base64.b64encode(b"me:pass word").decode()


async def test_allowed_traffic_goes_through_the_proxy(home, outside, authority, secure, web):
    outside.answers = {"b.test": [PUBLIC], "private.test": ["10.0.0.5"]}
    with servers.proxy({"a.test:443": secure.port, "b.test:443": secure.port}) as proxy:
        url = f"http://me:pass%20word@127.0.0.1:{proxy.port}"
        async with qsbx.open_host(proxy=url) as host, recording(host) as seen:
            sb = await host.create(
                allow=["a.test", "b.test", "private.test", "mirror.test", "udp://b.test:9"],
                extra_hosts={"mirror.test": "127.0.0.1"},
                ca_certs=authority.pem,
                secrets={"KEY": qsbx.Secret("the real key", hosts=["b.test"])},
            )
            assert await curl(sb, "https://a.test/") == "hello"
            assert await output(sb, 'curl -sS -H "X-Key: $KEY" https://b.test/') == "hello"
            assert secure.requests[1].headers["X-Key"] == "the real key"
            echoed = await curl(sb, "http://a.test/path")
            assert "Proxy-Authorization: Basic ****" in echoed
            assert "proxy answered with status 403" in await why_not(sb, seen, "http://a.test:81/")

            assert await curl(sb, f"http://mirror.test:{web.port}/") == "hello"
            assert "private address" in await why_not(sb, seen, "http://private.test/")
            assert "no rule allows c.test" in await why_not(sb, seen, "http://c.test/")
            assert "denied" in await curl(sb, "-x", "a.test:80", "http://c.test/")
            assert "403" in await curl(sb, "-x", "a.test:80", "https://c.test/")
            datagram = await sb.run("exec 3<>/dev/udp/b.test/9; echo >&3; cat <&3")
            assert "refused" in datagram.stderr
    assert [head.partition(" HTTP")[0] for head in proxy.heads] == [
        *("CONNECT a.test:443", "CONNECT b.test:443"),
        *("GET http://a.test/path", "CONNECT a.test:81"),
    ]
    assert all(f"Proxy-Authorization: Basic {LOGIN}" in head for head in proxy.heads)
    assert set(outside.dialled) == {"127.0.0.1"} and "c.test" not in outside.asked
