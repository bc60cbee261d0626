from qsbx._model.guest import Status

MiB = 1 << 20


async def test_the_status_follows_the_memory_and_disk_in_use(sb):
    machine = sb._link.transport._local.registry.owned[sb.id]
    before = await machine.channel.call("status", {}, Status)
    await sb.run("fallocate -l 64M /dev/shm/held; fallocate -l 200M file; sync", check=True)
    after = await machine.channel.call("status", {}, Status)
    assert 48 * MiB < after.memory_used - before.memory_used < 96 * MiB
    assert 200 * MiB <= after.disk_used - before.disk_used < 204 * MiB
