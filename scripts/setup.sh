#!/bin/sh
# Installs what is missing on Debian or Ubuntu, then qsbx and its test tools into .venv.
# With `demo` it leaves out the programs that only the tests need, and `slow` adds the slow tests'.
# `node` adds only the packages of package.json.
set -eu
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin
PYTHON=${PYTHON:-python3}

missing=
need() { command -v "$1" >/dev/null || missing="$missing $2"; }
case $(uname -m) in
    aarch64) need qemu-system-aarch64 qemu-system-arm ;;
    *) need qemu-system-x86_64 qemu-system-x86 ;;
esac
need mmdebstrap mmdebstrap
need mke2fs e2fsprogs
need fakeroot fakeroot
need newuidmap uidmap
if [ "${1:-}" != demo ]; then
    need qemu-img qemu-utils # The tests check disk layers with it.
    need git git
    need tmux tmux # The tests drive `qsbx top` in it.
    need ip iproute2
    need curl curl
    need busybox busybox # Its DHCP server serves the tests of bridges.
    need ssh openssh-client
    need rsync rsync
    need openssl openssl
    need /usr/bin/python3 python3 # The tests run it in QEMU's jail, which shows only /usr.
    need systemd-analyze systemd # The tests check the unit with it.
fi
if [ "${1:-}" = slow ]; then
    need skopeo skopeo
    need zstd zstd
    need bash-static bash-static # For small images that have bash.
    need go golang-go # The network's tests try a Go program and pg_isready in a guest.
    need pg_isready postgresql-client
    need chromium chromium
    need qemu-system-aarch64 qemu-system-arm
    need qemu-aarch64 qemu-user
fi
case ${1:-} in slow | node) need npm npm ;; esac
[ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || missing="$missing debian-archive-keyring"
"$PYTHON" -c 'import ensurepip' 2>/dev/null || missing="$missing python3 python3-venv"
# Landlock can jail QEMU too, so the demo does not ask for sudo for bubblewrap alone.
if [ "${1:-}" != demo ] || [ -n "$missing" ]; then
    need bwrap bubblewrap
fi

if [ -n "$missing" ]; then
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalents of these Debian packages:$missing" >&2
        exit 1
    fi
    echo "Installing$missing"
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    # One unreachable source must not stop the others from being used.
    $sudo apt-get update -qq || true
    # shellcheck disable=SC2086
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
fi

if ! cmp -s pyproject.toml .venv/installed.toml; then
    if ! "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "qsbx needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2
        exit 1
    fi
    echo "Installing qsbx into .venv"
    [ -x .venv/bin/pip ] || "$PYTHON" -m venv .venv
    .venv/bin/pip install --quiet --editable '.[dev]'
    cp pyproject.toml .venv/installed.toml
fi

case ${1:-} in slow | node)
    if ! cmp -s package.json node_modules/installed.json; then
        npm install --silent --no-audit --no-fund --no-package-lock --ignore-scripts
        cp package.json node_modules/installed.json
    fi
    ;;
esac

# Only unpacked, since installing the package would start a server.
if [ "${1:-}" = slow ] && ! PATH=$PATH:.venv/bin command -v docker-registry >/dev/null; then
    (cd .venv && apt-get download -qq docker-registry && dpkg-deb -x docker-registry_*.deb registry)
    ln -s ../registry/usr/bin/docker-registry .venv/bin/
fi

if [ "${1:-}" = slow ]; then
    if ! cmp -s pyproject.toml .venv/installed-slow.toml; then
        .venv/bin/pip install --quiet --editable '.[tofu,ray]' playwright schemathesis uv
        cp pyproject.toml .venv/installed-slow.toml
    fi
    # conda-forge builds Python for an old C library, so it lacks calls that others have.
    if ! cmp -s pyproject.toml .venv/conda/installed.toml; then
        if command -v micromamba >/dev/null; then
            [ -x .venv/conda/bin/pip ] ||
                micromamba create --quiet --yes --prefix "$PWD/.venv/conda" -c conda-forge \
                    python=3.13 pip
            .venv/conda/bin/pip install --quiet --editable '.[dev]'
            cp pyproject.toml .venv/conda/installed.toml
        else
            echo "The tests on conda's Python will fail: install micromamba." >&2
        fi
    fi
    # Harbor needs a later Python than qsbx does, and other versions of the frameworks.
    if [ -x .venv/conda/bin/python ] && ! cmp -s pyproject.toml .venv/harbor/installed.toml; then
        [ -d .venv/harbor ] || .venv/conda/bin/python -m venv .venv/harbor
        .venv/harbor/bin/pip install --quiet --editable '.[harbor]' 'harbor==0.26.0'
        cp pyproject.toml .venv/harbor/installed.toml
    fi
    # OpenAI's SDK pins an older SDK of E2B's, so each has an environment.
    environment() {
        name=$1
        shift
        cmp -s scripts/setup.sh ".venv/$name/installed.sh" && return
        "$PYTHON" -m venv ".venv/$name"
        ".venv/$name/bin/pip" install --quiet "$@"
        cp scripts/setup.sh ".venv/$name/installed.sh"
    }
    environment e2b e2b==2.68.0 e2b-code-interpreter==2.11.15 pytest
    environment agents 'openai-agents[e2b]==0.30.0'
    if [ ! -x .venv/node/bin/node ]; then
        if command -v micromamba >/dev/null; then
            micromamba create --quiet --yes --prefix "$PWD/.venv/node" -c conda-forge nodejs=22
        else
            echo "The test of E2B's JavaScript SDKs will fail: install micromamba." >&2
        fi
    fi
    if ! PATH=$PATH:.venv/bin command -v minio >/dev/null; then
        if command -v micromamba >/dev/null; then
            micromamba create --quiet --yes --prefix "$PWD/.venv/minio" -c conda-forge minio-server
            ln -sf ../minio/bin/minio .venv/bin/
        else
            echo "The tests of the store will fail: install minio, or micromamba to fetch it." >&2
        fi
    fi
    if ! PATH=$PATH:.venv/bin command -v tofu >/dev/null; then
        if command -v micromamba >/dev/null; then
            micromamba create --quiet --yes --prefix "$PWD/.venv/opentofu" -c conda-forge opentofu
            ln -sf ../opentofu/bin/tofu .venv/bin/
        else
            echo "The OpenTofu tests will fail: install tofu, or micromamba to fetch it." >&2
        fi
    fi
fi
