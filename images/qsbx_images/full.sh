# Runs as root inside the new full image, after base.sh.

# The agent makes this PID 1.
mkdir -p /etc/qsbx
ln -s /usr/lib/systemd/systemd /etc/qsbx/init
usermod --append --groups docker,systemd-journal agent

# qsbx runs cloud-init's stages itself, and only when there is user data.
touch /etc/cloud/cloud-init.disabled
echo 'datasource_list: [NoCloud]' >/etc/cloud/cloud.cfg.d/90_dpkg.cfg

# The clock jumps at every wake, which would set off all calendar timers at once, in every clone.
for timer in /usr/lib/systemd/system/*.timer; do
    ln -sf /dev/null "/etc/systemd/system/${timer##*/}"
done

# The agent sets up the network and the clock, and nobody is at the console.
systemctl mask getty.target getty-static.service serial-getty@.service e2scrub_reap.service \
    systemd-networkd.service systemd-networkd.socket systemd-networkd-wait-online.service \
    systemd-timesyncd.service systemd-firstboot.service systemd-random-seed.service
systemctl disable ssh.service
systemctl set-default multi-user.target

# As in base, /tmp is on the disk and outlasts a reboot.
systemctl mask tmp.mount
echo 'd /tmp 1777 root root -' >/etc/tmpfiles.d/tmp.conf

cd /etc/systemd
mkdir -p journald.conf.d system.conf.d system/ssh.service.d system-generators
ln -s /dev/null system-generators/systemd-ssh-generator
# journalctl finds a journal on the disk by the machine's id, which changes in every clone.
printf '[Journal]\nStorage=volatile\n' >journald.conf.d/qsbx.conf
printf '[Manager]\nShowStatus=no\nDefaultTimeoutStartSec=5min\n' >system.conf.d/qsbx.conf
printf '[Service]\nExecStartPre=\nExecStartPre=/usr/bin/ssh-keygen -A\n' \
    >system/ssh.service.d/keys.conf
rm -f /var/lib/dbus/machine-id
ln -s /etc/machine-id /var/lib/dbus/machine-id
