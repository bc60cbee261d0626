"""A database, started as Docker would start it, and forked."""

import io
import os

import pytest

import qsbx
from qsbx._images import debian, tools
from qsbx_images import Recipe
from tests.support import homes, oci
from tests.support.guests import output

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("own_images")]

# As in the official image: root prepares the folder, and the first start makes the database.
START = b"""#!/bin/sh -e
if [ "$(id -u)" = 0 ]; then
    install -d -o postgres -m 700 "$PGDATA" /run/postgresql
    exec setpriv --reuid=postgres --regid=postgres --init-groups "$0" "$@"
fi
: "${POSTGRES_AUTH:?is not set}"
[ -s "$PGDATA/PG_VERSION" ] || initdb --no-sync --auth="$POSTGRES_AUTH"
exec "$@"
"""
SETTINGS = {
    "Entrypoint": ["start"],
    "Cmd": ["postgres"],
    "Env": ["PGDATA=/data", "PATH=/usr/local/bin:/usr/lib/postgresql/17/bin:/usr/bin"],
    "Volumes": {"/data": {}},
    "StopSignal": "SIGINT",
    "Healthcheck": {"Test": ["CMD", "pg_isready", "-h", "localhost"]},
}


async def debian_with_postgres():
    if not (path := homes.CACHE / "postgresql.tar").exists():
        recipe = Recipe(
            packages=("postgresql-17", "sudo"), script="base.sh", user="root", workdir="/"
        )
        unshare, draft = await tools.require_builder("base"), path.with_suffix(f".{os.getpid()}")
        await debian.install(recipe, draft, lambda _: None, unshare=unshare)
        draft.rename(path)
    return path.read_bytes()


@pytest.mark.parametrize("host", ["embedded"], indirect=True)
async def test_postgres_starts_by_its_entrypoint_and_each_fork_has_its_own_data(host):
    layers = [
        await debian_with_postgres(),
        oci.tar(oci.entry("usr/local/bin/start", START, mode=0o755)),
    ]
    await host.images.import_(io.BytesIO(oci.docker_archive(layers, "postgres:17", **SETTINGS)))

    def sql(sb, text):
        return output(sb, ["psql", "-h", "localhost", "-U", "postgres", "-qAtc", text])

    async with await host.create(image="postgres:17", entrypoint=True) as unset:
        with pytest.raises(qsbx.NotReady, match="POSTGRES_AUTH: is not set"):
            await unset.wait_for_port(5432, timeout=None)

    sb = await host.create(image="postgres:17", entrypoint=True, env={"POSTGRES_AUTH": "trust"})
    await sb.wait_for_port(5432, timeout=None)
    while (await sb.health()).status != "healthy":  # It listens a moment before it answers.
        assert (await sb.processes())[0].exit is None
    await sql(sb, "create table t (who text); insert into t values ('parent')")
    forks = await sb.fork(3, name="db")
    for fork in forks:
        await sql(fork, f"insert into t values ('{fork.name}')")
    for fork in forks:
        assert await sql(fork, "select who from t order by who") == f"{fork.name}\nparent"
    assert await sql(sb, "select who from t") == "parent"

    await sb.reboot()
    await sb.wait_for_port(5432, timeout=None)
    while (await sb.health()).status != "healthy":
        assert (await sb.processes())[0].exit is None
    assert await sql(sb, "select who from t") == "parent"
    log = (await (await sb.attach("entrypoint")).read(stream="stderr")).data
    assert b"database system was shut down at" in log  # In good order, with no recovery.
