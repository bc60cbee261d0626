"""Two servers with TLS, each a process with its own home in its own network namespace."""

import contextlib
import ipaddress

import qsbx
from tests.support import namespaces, servers, serving

PORT = 7463


class Site:
    def __init__(self, stack, home, place, number, authority, certificate):
        self._stack, self._authority, self._certificate = stack, authority, certificate
        self.home, self.place = home, place
        self.url = f"wss://{namespaces.address(number)}:{PORT}"
        self.server = self.token = None

    async def start(self, setup="", **options):
        options |= {"listen": self.url, "tls_cert": str(self._certificate)}
        starting = serving.process(self.home, prefix=self.place.prefix, setup=setup, **options)
        self.server = await self._stack.enter_async_context(starting)
        if self.token is None:
            async with qsbx.connect(qsbx.local_url(self.home)) as host:
                self.token = (await host.tokens.create(scopes="admin")).secret

    def connect(self, **options):
        return qsbx.connect(self.url, self.token, ca_certs=self._authority.pem, **options)


@contextlib.asynccontextmanager
async def pair(first_home, second_home, folder):
    """Yield the hub, which the calling thread is in meanwhile, and two sites to `start`."""
    authority = servers.Authority(folder)
    authority.context(*(ipaddress.ip_address(namespaces.address(number)) for number in (2, 3)))
    (folder / "ca.pem").write_text(authority.pem)
    with namespaces.network(2) as (hub, *places), hub.entered():
        async with contextlib.AsyncExitStack() as stack:
            sites = zip((first_home, second_home), places, (2, 3), strict=True)
            yield hub, *(Site(stack, *site, authority, folder / "server.pem") for site in sites)
