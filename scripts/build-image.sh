#!/bin/sh
# Builds an image, by default base, unless it is there, through sudo where user namespaces are denied.
set -eu
qsbx=$(dirname "$0")/../.venv/bin/qsbx
image=${1:-base}

if ! "$qsbx" image list --json | grep -q "\"name\": \"$image\"" &&
    "$qsbx" doctor --json | grep -q 'build it once with sudo'; then
    echo "User namespaces are not available, so the image is built with sudo."
    sudo "$qsbx" image export "$image" - | "$qsbx" image import -
else
    "$qsbx" image build "$image" >/dev/null
fi
