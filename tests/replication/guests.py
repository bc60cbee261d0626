"""A guest whose state can be told: a number in a process's memory, and a file to match."""

from tests.support import guests
from tests.support.commands import output

KEPT = {**guests.SMALL, "persistent": True, "idle": None}

_KEEPER = """mkfifo /tmp/in; exec <>/tmp/in
while read reply new; do n=${new:-$n}; echo $n >$reply; done"""
_ASK = "r=$(mktemp); echo $r {} >/tmp/in; until [ -s $r ]; do sleep 0.02; done; cat $r"


async def create(host, name="kept", **options):
    sb = await host.create(name=name, **{**KEPT, **options})
    await sb.spawn(_KEEPER, name="keeper")
    await output(sb, "until [ -e /tmp/in ]; do sleep 0.1; done")
    await set_number(sb, 0)
    return sb


async def set_number(sb, number):
    write = f"yes {number} | head -c 1M | dd of=n{number} bs=1M iflag=fullblock oflag=direct"
    await output(sb, f"{write} && ({_ASK.format(number)})")


async def number(sb):
    """Return the number that the process has, once the disk is seen to have its file."""
    found = int(await output(sb, _ASK.format(""), timeout=60))
    read = f"dd if=n{found} bs=1M iflag=direct status=none"
    await output(sb, f"{read} | cmp - <(yes {found} | head -c 1M)")
    return found
