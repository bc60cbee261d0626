"""One trial's sandbox, as Harbor's environment."""

import asyncio
import contextlib
import math
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.compose_service_ops import ComposeServiceOpsMixin
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

import qsbx
import qsbx.aio
from qsbx.cli import description

from .. import _hosts
from . import _images
from ._commands import run
from ._compose import Compose

# What the guest's own system takes, so that a task has the memory that it asks for.
_SYSTEM_MIB, _DOCKER_MIB = 256, 768
_DEFAULT_MIB = 2048
_KEEP_ALIVE = ("sh", "-c", "sleep infinity")  # Harbor's CMD for the main container.
_HEALTH_SECONDS = 1
_BUILDER = {
    "cpus": 2,
    "memory": "4G",
    "disk": "40G",
}  # The same for all, so that they share a cache.
_FOR_BUILDS = (*_BUILDER, "extra_hosts", "ca_certs", "accel", "cpu_model")


class QsbxOptions(EnvironmentOptions):  # type: ignore[misc]
    config: str | None = Field(None, description="A TOML file of options for every sandbox.")


class Qsbx(ComposeServiceOpsMixin, BaseEnvironment):  # type: ignore[misc]
    """A task with one container is a sandbox of its image. Several run in a sandbox's Docker.

    Built images are kept as harbor/task:HASH, and Compose's builds are not cached. A guest gets 256
    MiB more than `memory_mb` for its system, or 768 with Compose. Builds and pulls have the public
    network, and by default 2 CPUs, 4 GiB and a disk of 40 GiB.
    """

    options_model = QsbxOptions
    _sandbox: qsbx.aio.Sandbox | None = None
    _compose: Compose | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stack = contextlib.AsyncExitStack()
        self._given = description.read(self.options.config) if self.options.config else {}
        if self._host_mounts:
            raise ValueError("a qsbx sandbox cannot mount a folder of the host")

    @staticmethod
    def type() -> str:
        return "qsbx"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        flags = [name for name in EnvironmentCapabilities.model_fields if "allowlist" in name]
        flags += ["disable_internet", "dynamic_network_policy", "docker_compose"]
        return EnvironmentCapabilities(**dict.fromkeys(flags, True))

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def sandbox(self) -> qsbx.aio.Sandbox:
        """For an agent that wants to checkpoint, fork or sleep it."""
        if self._sandbox is None:
            raise qsbx.NotRunning("the environment has not been started")
        return self._sandbox

    @property
    def _uses_compose(self) -> bool:
        has_file = (self.environment_dir / COMPOSE_FILE_NAME).exists()
        return bool(has_file or self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        host = await self._stack.enter_async_context(_shared.lend())
        named = self.task_env_config.docker_image
        is_prebuilt = should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=named, force_build=force_build
        )
        if self._uses_compose:
            # Its builds and pulls are not the trial's, so the trial's policy starts after them.
            full, allow = await host.images.inspect("full"), self._allowed(NetworkPolicy())
            await self._create(host, _DOCKER_MIB, full, allow=allow)
            self._compose = Compose(self, self.sandbox, named if is_prebuilt else None)
            await self._compose.prepare(host)
            await self._apply_network_policy(self.network_policy)
            await self._compose.up()
        else:
            await self._start_alone(host, named if is_prebuilt else None, force_build)
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def _start_alone(self, host: qsbx.aio.Host, named: str | None, force: bool) -> None:
        if named is not None:
            image = await _images.pulled(host, named)
        else:
            options = {name: self._given[name] for name in _FOR_BUILDS if name in self._given}
            options = _BUILDER | options | {"allow": self._allowed(NetworkPolicy())}
            name = f"harbor/task:{self.environment_id}"
            image = await _images.built(host, name, self.environment_dir, options, force=force)
        config = image.config
        await self._create(
            host,
            _SYSTEM_MIB,
            image,
            allow=self._allowed(self.network_policy),
            env={**self._given.get("env", {}), **self._startup_env()},
            entrypoint=bool(config.entrypoint or config.healthcheck)
            and [*config.entrypoint, *_KEEP_ALIVE],
        )
        while (report := await self.sandbox.health()) and report.status == "starting":
            await asyncio.sleep(_HEALTH_SECONDS)
        if report and report.status != "healthy":
            raise qsbx.NotReady(
                f"the image's HEALTHCHECK {report.exit.describe()}", stderr=report.output
            )

    async def _create(
        self, host: qsbx.aio.Host, system_mib: int, image: qsbx.ImageInfo, **options: Any
    ) -> None:
        storage = (self._effective_storage_mb or 0) << 20
        shape: dict[str, Any] = {
            "cpus": math.ceil(self._effective_cpus or 1),
            "memory": f"{(self._effective_memory_mb or _DEFAULT_MIB) + system_mib}M",
            "disk": f"{image.size + storage}B" if storage else None,
        }
        labels = {**self._given.get("labels", {}), "harbor-trial": self.session_id}
        wanted = {**shape, **self._given, **options, "image": image.name, "labels": labels}
        self._sandbox = await self._stack.enter_async_context(await host.create(**wanted))

    def _allowed(self, policy: NetworkPolicy) -> list[Any]:
        """The file's rules add to a public network, and never to one that a task restricts."""
        if policy.network_mode == NetworkMode.PUBLIC:
            return ["*", *self._given.get("allow", ())]
        return list(policy.allowed_hosts)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.update(allow=self._allowed(network_policy))

    async def stop(self, delete: bool) -> None:
        """As with Docker, the sandbox goes either way. Its image is kept for the next trial."""
        self._sandbox = self._compose = None
        await self._stack.aclose()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env = cwd or self.task_env_config.workdir, self._merge_env(env)
        user = self._resolve_user(user)
        if self._compose is not None:
            return await self._compose.exec(command, cwd, env, timeout_sec, user)
        return await run(
            *(self.sandbox, ["bash", "-c", command], timeout_sec, self._output_callback()),
            cwd=cwd,
            env=env,
            user=None if user is None else str(user),
        )

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if self._compose is not None:
            await self._compose.upload_file(source_path, target_path)
            return
        with contextlib.suppress(OSError):
            if (await self.sandbox.files.stat(target_path, user="root")).is_dir:
                target_path = f"{target_path}/{Path(source_path).name}"
        await self.sandbox.files.upload(Path(source_path).resolve(), target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        if self._compose is not None:
            await self._compose.upload_dir(source_dir, target_dir)
            return
        await self.sandbox.files.upload(Path(source_dir).resolve(), target_dir, user="root")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        if self._compose is not None:
            await self._compose.download_file(source_path, target_path)
            return
        await self.sandbox.files.download(source_path, target_path, user="root")

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        if self._compose is not None:
            await self._compose.download_dir(source_dir, target_dir)
            return
        await self.sandbox.files.download(source_dir, target_dir, user="root")

    def _compose_service_transport(self, service: str | None) -> Compose:
        if self._compose is None:
            raise self._compose_unsupported(service)
        return self._compose


_shared = _hosts.Shared()
