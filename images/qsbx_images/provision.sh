# Runs as root in a new sandbox: gives the user data on stdin to cloud-init, and runs its stages.
set -eu
command -v cloud-init >/dev/null || exit 127

fail() {
    echo "qsbx: failed: $1"
    exit 1
}

stage() {
    echo "qsbx: stage: $1"
    name=$1
    shift
    cloud-init "$@" </dev/null || fail "cloud-init could not $name"
}

seed=/var/lib/cloud/seed/nocloud
status=/var/lib/cloud/data/status.json
mkdir -p "${seed%/*}" /etc/cloud/cloud.cfg.d
rm -rf "$seed" "$status" /var/log/cloud-init.log
mkdir -m 700 "$seed"
trap 'rm -rf "$seed"' EXIT
cat >"$seed/user-data"
echo "instance-id: qsbx-$(cat /etc/machine-id)" >"$seed/meta-data"

# Its name sorts last, so that no other source of data is ever looked for.
settings=/etc/cloud/cloud.cfg.d/zzz-qsbx.cfg
user=$(getent passwd 1000 | cut -d: -f1)
cat >"$settings" <<END
datasource_list: [NoCloud]
datasource: {NoCloud: {fs_label: null}}
network: {config: disabled}
preserve_hostname: true
growpart: {mode: "off"}
resize_rootfs: false
locale: false
ssh_deletekeys: false
ssh_genkeytypes: []
no_ssh_fingerprints: true
ssh: {emit_keys_to_console: false}
system_info:
  default_user: {name: "${user:-root}", groups: [], sudo: null, lock_passwd: false}
END

stage "read the user data" init --local
stage "write files and add users" init

# cloud-init only warns of user data that it cannot use, and goes on without it.
if grep -q 'Failed loading yaml\|Failed at merging\|Unhandled non-multipart' "$status"; then
    fail "the user data is not valid"
fi
if grep -q 'Ignoring jinja template\|Failed to render templated' "$status"; then
    fail "the user data is not a valid template"
fi
if grep -q 'failed schema validation' "$status"; then
    cloud-init schema --system 2>&1 </dev/null | tee "$seed/schema"
    ! grep -q 'Additional properties' "$seed/schema" || fail "the user data has an unknown key"
fi

stage "apply the settings" modules --mode=config
# As cloud-init writes it, only the last command's failure would count.
runcmd=/var/lib/cloud/instance/scripts/runcmd
[ ! -f "$runcmd" ] || sed -i '1s|^#!/bin/sh$|#!/bin/sh -e|' "$runcmd"
stage "install packages and run commands" modules --mode=final
