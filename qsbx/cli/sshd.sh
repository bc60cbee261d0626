# Runs as root in a guest, under any POSIX sh: prints its SSH host key on one line, then serves one
# connection on stdin and stdout. $QSBX_SSH_KEYS has the keys to admit, and $1 names the job.

# This comes first, so that no name used below can disturb a variable of the sandbox's.
set -- "$1" "$QSBX_SSH_KEYS"
unset QSBX_SSH_KEYS QSBX_SSHD OLDPWD SHLVL
set -- "$@" "$(
    [ "$HOME" != /root ] || unset HOME
    [ "$USER" != root ] || unset USER
    [ "$LOGNAME" != root ] || unset LOGNAME
    while IFS= read -r QSBX_LINE; do
        case $QSBX_LINE in root:*:"$SHELL") unset SHELL && break ;; esac
    done </etc/passwd
    export PWD
    export -p
)"
folder=/run/qsbx-$1
umask 022
fail() { echo "$*" >&2; exit 1; }
tool() { PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$@"; }

for sshd in /usr/local/sbin/sshd /usr/sbin/sshd /usr/bin/sshd ''; do
    [ -x "$sshd" ] && break
done
[ -n "$sshd" ] || fail "it has no sshd: install openssh-server in it, or use \`qsbx shell\`"
tool mkdir -p /run/sshd "$folder" || exit
trap 'tool rm -rf "$folder"' EXIT
trap exit HUP TERM

# The link decides between connections that each found no key.
key=/etc/ssh/ssh_host_ed25519_key
if [ ! -s $key ]; then
    new=/etc/ssh/.$1
    tool mkdir -p /etc/ssh && tool ssh-keygen -q -t ed25519 -N '' -f "$new" </dev/null >&2 &&
        { tool ln "$new" $key || { [ ! -s $key ] && tool cp -p "$new" $key; }; } 2>/dev/null &&
        tool mv "$new.pub" $key.pub
    tool rm -f "$new" "$new.pub"
fi
if [ -s $key ] && [ -s $key.pub ] && [ ! $key -nt $key.pub ] && read -r public <$key.pub; then
    printf '%s\n' "$public"
else
    tool ssh-keygen -y -f $key </dev/null || fail "it has no usable host key: is its disk full?"
fi

# sshd starts a session with a clean environment in the user's home. This puts back the sandbox's
# variables and workdir, less what was only true of root.
printf '%s\n' "$3" \
    'case $PATH in *:/root/.local/bin) PATH=${PATH%/root/.local/bin}$HOME/.local/bin; esac' \
    'cd "$PWD" 2>/dev/null || PWD=$(pwd -P); unset OLDPWD' \
    '[ -n "${SSH_ORIGINAL_COMMAND+set}" ] || exec "$SHELL"' \
    'set -- "$SSH_ORIGINAL_COMMAND"; unset SSH_ORIGINAL_COMMAND' \
    'exec "$SHELL" -c "$1"' >"$folder/session"
printf '%s\n' "$2" >"$folder/keys"

for sftp in /usr/lib/openssh /usr/lib/ssh /usr/libexec/openssh /usr/libexec/ssh /usr/libexec; do
    [ -x $sftp/sftp-server ] && break
done
# Without PAM, sshd refuses an account that has never had a password. With it, a login is slower.
pam=
if [ -e /etc/pam.d/sshd ]; then
    while IFS=: read -r name password _; do
        [ -d "/home/$name" ] || [ "$name" = root ] || continue
        case $password in '!'*) pam='UsePAM yes' ;; esac
    done </etc/shadow
fi
printf '%s\n' "HostKey $key" "AuthorizedKeysFile $folder/keys" 'StrictModes no' \
    'AuthenticationMethods publickey' 'PermitRootLogin prohibit-password' "$pam" \
    'PrintMotd no' 'PrintLastLog no' 'LoginGraceTime 0' 'MaxAuthTries 32' \
    "Subsystem sftp $sftp/sftp-server" "ForceCommand exec /bin/sh $folder/session" \
    >"$folder/config"

"$sshd" -i -e -f "$folder/config"
