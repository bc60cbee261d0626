#!/bin/sh
# Builds the base image unless it is there, through sudo where user namespaces are denied.
set -eu
qsbx=$(dirname "$0")/../.venv/bin/qsbx

if ! "$qsbx" image list --json | grep -q '"name": "base"' &&
    "$qsbx" doctor --json | grep -q 'build it once with sudo'; then
    echo "User namespaces are not available, so the image is built with sudo."
    sudo "$qsbx" image export base - | "$qsbx" image import -
else
    "$qsbx" image build >/dev/null
fi
