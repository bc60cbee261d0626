"""Scripts of qsbx's own that the host runs in a guest."""

from .._model.guest import Command
from .._model.names import new_id

# Only a clone whose original had keys pays for this. A running sshd reloads on SIGHUP.
NEW_SSH_KEY = (
    b"ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key && "
    b"read pid </run/sshd.pid && grep -qx sshd /proc/$pid/comm && kill -HUP $pid"
)

WAIT_FOR_SERVICES = b"""
until [ -S /run/systemd/private ]; do sleep 0.5; done
while :; do
    case $(systemctl is-system-running --wait) in running|degraded|maintenance) exit; esac
    sleep 0.5
done
"""

# Services stop as at a shutdown, but the disks stay mounted and the agent goes on.
STOP_SERVICES = b"""
mkdir -p /run/systemd/system
printf '[Unit]\\nDefaultDependencies=no\\nRequires=shutdown.target\\nAfter=shutdown.target\\n' \
    >/run/systemd/system/qsbx-stop.target
systemctl start --job-mode=replace-irreversibly qsbx-stop.target
"""


def own_command(script: bytes | tuple[bytes, ...], user: str | None, seconds: float) -> Command:
    """Return the command for a script or an argv of qsbx's own."""
    return Command(
        id=new_id(),
        argv=script if isinstance(script, tuple) else (),
        script=script if isinstance(script, bytes) else None,
        env={},
        cwd=b"/",
        user=user,
        login=False,
        merge_stderr=True,
        timeout=seconds,
    )
