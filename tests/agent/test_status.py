from tests.support.guests import UNBIND_BALLOON

MiB = 1 << 20


async def test_the_status_follows_the_memory_and_disk_in_use(sb):
    await sb.run(UNBIND_BALLOON, user="root", check=True)  # What it is giving back counts as used.
    before = await sb.stats()
    await sb.run("fallocate -l 64M /dev/shm/held; fallocate -l 200M file; sync", check=True)
    after = await sb.stats()
    assert 48 * MiB < after.memory_used - before.memory_used < 96 * MiB
    assert 200 * MiB <= after.disk_used - before.disk_used < 204 * MiB
