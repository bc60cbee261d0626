"""E2B's options for a new sandbox, as the library's."""

from typing import Annotated, Any

from pydantic import Field

from ..._api.host import Host
from ..._model.tokens import TokenInfo
from ..options import labelled
from .lifetime import DEFAULT_TIMEOUT, Lifetime
from .wire import Message, unsupported

Seconds = Annotated[int, Field(gt=0, le=1 << 31)]

_IMAGES = {"code-interpreter-v1": "data"}
EVERYWHERE = "0.0.0.0/0"


class Egress(Message):
    allow_out: list[str] = Field(default_factory=list)
    deny_out: list[str] = Field(default_factory=list)
    allow_internet_access: bool | None = None
    dns_servers: Any = None
    egress_proxy: Any = None
    rules: Any = None

    def allow(self, token: TokenInfo) -> list[str]:
        """What E2B calls the internet is, here, what the server's owner has allowed the token."""
        refuse(self, "dns_servers", "egress_proxy", "rules")
        is_closed = self.allow_internet_access is False or EVERYWHERE in self.deny_out
        internet = [] if is_closed or token.quota is None else list(token.quota.allow)
        if internet and self.deny_out:
            raise unsupported("denying some addresses only", "deny all, and name those to allow")
        return [*internet, *("*" if rule == EVERYWHERE else rule for rule in self.allow_out)]


class Network(Egress):
    allow_public_traffic: bool = True  # Old SDKs always ask, so a refusal comes with the traffic.
    expose_localhost_ports: Any = None
    mask_request_host: str | None = Field(
        default=None, max_length=255, pattern=r"^[\w.:${}\[\]-]*$"
    )
    https_ports: Any = None


class AutoResume(Message):
    enabled: bool


class NewSandbox(Message):
    template: str = Field(alias="templateID")
    timeout: Seconds = DEFAULT_TIMEOUT
    cpu_count: int | None = None
    memory_mb: int | None = Field(None, alias="memoryMB")
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume | None = None
    paused_retention_seconds: Seconds | None = None
    secure: bool = True  # It is, whatever this says.
    allow_internet_access: bool | None = None
    network: Network = Field(default_factory=Network)
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[str, str] = Field(default_factory=dict)
    volume_mounts: Any = None
    mcp: Any = None
    iam: Any = None

    async def options(self, host: Host, token: TokenInfo) -> dict[str, Any]:
        refuse(self, "mcp", "iam", "volume_mounts")
        refuse(self.network, "expose_localhost_ports", "https_ports")
        lifetime = Lifetime(
            template=self.template,
            auto_pause=self.auto_pause,
            keep_memory=self.auto_pause_memory,
            auto_resume=self.auto_resume is not None and self.auto_resume.enabled,
            retention=self.paused_retention_seconds,
            public=self.network.allow_public_traffic,
            host_mask=self.network.mask_request_host,
        )
        network = self.network
        if self.allow_internet_access is not None and network.allow_internet_access is not False:
            given = {"allow_internet_access": self.allow_internet_access}
            network = network.model_copy(update=given)
        options = lifetime.running_for(self.timeout).options(labelled(self.metadata), token)
        options |= {"env": self.env_vars, "allow": network.allow(token), "persistent": True}
        if self.cpu_count is not None:
            options["cpus"] = self.cpu_count
        if self.memory_mb is not None:
            options["memory"] = f"{self.memory_mb}M"
        name = snapshot_name(self.template)
        if any(
            name in (each.id, each.full_name) or (name, token.tenant) == (each.name, each.tenant)
            for each in await host.checkpoints.list()
        ):
            return {**options, "checkpoint": name}
        return {**options, "image": _IMAGES.get(self.template, self.template)}


def snapshot_name(template: str) -> str:
    return template.removesuffix(":default")


def refuse(message: Message, *names: str) -> None:
    """Raise if one of these options was given a value."""
    for name in names:
        if getattr(message, name):
            raise unsupported(f"the option {name}")
