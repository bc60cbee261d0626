#!/bin/busybox sh
# The initramfs's /init: mount the runtime, and hand over to the agent's boot code.
set -e
export PATH=/bin

busybox mount -t devtmpfs dev /dev
for module in /modules/*.ko; do
    busybox insmod "$module"
done
busybox mount -t ext4 -o ro /dev/vda /runtime
busybox mount -t tmpfs -o size=16m,mode=755 run /runtime/run
busybox cp -r /qsbx_agent /runtime/run/
busybox mount --move /dev /runtime/dev
exec busybox switch_root /runtime /usr/bin/qsbx-agent -S -B /run/qsbx_agent/boot.py
