"""A task with several services: Docker Compose, inside a `full` sandbox."""

import json
import posixpath
import re
from pathlib import Path
from typing import Any

from harbor.environments.base import ExecResult
from harbor.environments.definition import COMPOSE_FILE_NAME
from harbor.environments.dind_compose import DinDComposeOps
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH, self_bind_mount
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars

import qsbx
import qsbx.aio
from qsbx import _dockerfile

from . import _images
from ._commands import run

_FOLDER = "/harbor"
_CONTEXT = f"{_FOLDER}/environment"
_CLIENTS_OWN = re.compile(r"PATH|HOME|(DOCKER|COMPOSE|LD)_.*")  # These would change the client too.


class Compose(DinDComposeOps):  # type: ignore[misc]
    """Harbor's own class turns commands and copies into those of Compose."""

    _MAIN_LOGIN_SHELL = False
    _CP_FILE_TIMEOUT_SEC = _CP_DIR_TIMEOUT_SEC = 3600

    def __init__(self, environment: Any, sandbox: qsbx.aio.Sandbox, prebuilt: str | None) -> None:
        self._env = environment
        self._sandbox = sandbox
        self._prebuilt = prebuilt
        self._files: list[str] = []
        self._mounts = [self_bind_mount(mount) for mount in environment._mounts]
        megabytes = environment._effective_memory_mb
        self._variables = {
            **environment._startup_env(),
            **legacy_log_mount_env_vars(self._mounts, host_value="target"),
            **ComposeInfraEnvVars(
                main_image_name="main",
                context_dir=_CONTEXT,
                prebuilt_image_name=prebuilt,
                cpus=environment._effective_cpus,
                memory=megabytes and f"{megabytes}M",
            ).to_env_dict(),
        }

    async def prepare(self, host: qsbx.aio.Host) -> None:
        """Send the task's files, and get every service its image."""
        files, folder = self._sandbox.files, self._env.environment_dir
        await files.mkdir(_CONTEXT, user="root")
        if folder.is_dir():
            await self._stage_dir_to_host(folder, _CONTEXT)
        await self._add_file(
            (COMPOSE_PREBUILT_PATH if self._prebuilt else COMPOSE_BUILD_PATH).read_bytes()
        )
        if (folder / COMPOSE_FILE_NAME).exists():
            self._files.append(f"{_CONTEXT}/{COMPOSE_FILE_NAME}")
        for path in self._env.extra_docker_compose_paths:
            await self._add_file(path.read_bytes())
        literal = {
            name: value.replace("$", "$$") for name, value in self._env._startup_env().items()
        }
        main = {"environment": literal, "volumes": self._mounts}
        await self._add_file(json.dumps({"services": {"main": main}}).encode())
        for mount in self._mounts:
            await files.mkdir(mount["target"], mode=0o777, user="root")
        for name in await self._images_named():
            if (image := await _images.find(host, name)) is not None and "@" not in name:
                await host.images.load_into(self._sandbox, image.name)
        await self._checked("create")

    async def up(self) -> None:
        await self._checked(
            "up", "--detach", "--wait", "--no-build", "--no-recreate", "--pull=never"
        )

    async def _add_file(self, text: bytes) -> None:
        self._files.append(path := f"{_FOLDER}/{len(self._files)}.yaml")
        await self._sandbox.files.write(path, text, user="root")

    async def _images_named(self) -> list[str]:
        named = []
        for service in json.loads(await self._checked("config", "--format=json"))[
            "services"
        ].values():
            if (build := service.get("build")) is None:
                named.append(service["image"])
                continue
            path = posixpath.join(build["context"], build.get("dockerfile", "Dockerfile"))
            text = build.get("dockerfile_inline", "")
            if await self._sandbox.files.exists(path, user="root"):
                text = text or (await self._sandbox.files.read_bytes(path, user="root")).decode(
                    "utf-8-sig", "replace"
                )
            named += _dockerfile.images_named(text, build.get("args") or {})
        return list(dict.fromkeys(named))

    async def _checked(self, *words: str) -> str:
        result = await self._sandbox.run(self._argv(*words), env=self._variables, user="root")
        if not result.ok:
            printed = (result.stdout + result.stderr)[-4000:]
            raise qsbx.BuildError(f"docker compose {words[0]} {result.describe()}", stderr=printed)
        return result.stdout

    def _argv(self, *words: str) -> list[str]:
        # By its path, since the task's variables may have a PATH. The log keeps only errors.
        first = ["/usr/bin/docker", "--log-level=error", "compose", "--project-name=task"]
        files = [f"--file={path}" for path in self._files]
        return [*first, f"--project-directory={_CONTEXT}", *files, *words]

    async def _compose_exec(
        self, subcommand: list[str], timeout_sec: int | None = None
    ) -> ExecResult:
        """Variables go by the environment, which keeps their values out of the audit log."""
        words, env = list(subcommand), dict(self._variables)
        for index in range(2, len(words) - 4, 2) if words[0] == "exec" else ():
            name, _, value = words[index + 1].partition("=")
            if words[index] == "-e" and not _CLIENTS_OWN.fullmatch(name):
                words[index + 1], env[name] = name, value
        show = self._env._output_callback() if words[0] == "exec" else None
        return await run(self._sandbox, self._argv(*words), timeout_sec, show, env=env, user="root")

    async def _host_exec(self, command: str, timeout_sec: int | None = None) -> ExecResult:
        return await run(self._sandbox, ["bash", "-c", command], timeout_sec, None, user="root")

    async def _stage_file_to_host(self, source_path: Path | str, host_path: str) -> None:
        await self._sandbox.files.upload(Path(source_path).resolve(), host_path, user="root")

    async def _fetch_file_from_host(self, host_path: str, target_path: Path | str) -> None:
        await self._sandbox.files.download(host_path, target_path, user="root")

    _stage_dir_to_host, _fetch_dir_from_host = _stage_file_to_host, _fetch_file_from_host
