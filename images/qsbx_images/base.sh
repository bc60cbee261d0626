# Runs as root inside the new base image.
set -eu

useradd --create-home --uid 1000 --shell /bin/bash --password '*' agent
echo 'agent ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/agent
echo 'Defaults !fqdn' >/etc/sudoers.d/no-lookups
chmod 440 /etc/sudoers.d/agent /etc/sudoers.d/no-lookups
install -d -o agent -g agent /workspace

# Nothing of the building host, and nothing that clones would share, stays in the image.
echo sandbox >/etc/hostname
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >/etc/hosts
: >/etc/resolv.conf
: >/etc/machine-id
rm -f /etc/ssh/ssh_host_*
echo '[ "$(id -u)" != 0 ] || ssh-keygen -A >/dev/null' >>/etc/default/ssh

# The system's Python belongs to the sandbox's user, who expects `pip install` to work.
printf '[global]\nbreak-system-packages = true\n' >/etc/pip.conf
