#!/bin/sh
# Runs MinIO as a store for qsbx until it is stopped, and prints the variables for using it.
#
#   store.sh FOLDER                      a trial, on loopback, with a password of its own
#   store.sh FOLDER NODE1 NODE2 NODE3    one of three nodes; run the same on each
#
# The three take their credentials from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
# They speak plain HTTP, so keep them on a private network. STORE_PORT is 9000 by default.
set -eu
fail() { echo "store.sh: $1" >&2 && exit 1; }

[ $# = 1 ] || [ $# = 4 ] || fail "give a folder, and for a replicated store its three nodes"
command -v minio >/dev/null || fail "install minio: micromamba install -c conda-forge minio-server"
command -v curl >/dev/null || fail "install curl"
umask 077
mkdir -p -- "$1"
folder=$(cd -- "$1" && pwd) port=${STORE_PORT:-9000}
shift

if [ $# = 0 ]; then
    [ -s "$folder/password" ] || od -An -N16 -tx1 /dev/urandom | tr -d ' \n' >"$folder/password"
    AWS_ACCESS_KEY_ID=qsbx AWS_SECRET_ACCESS_KEY=$(cat "$folder/password")
    secret=$AWS_SECRET_ACCESS_KEY
    set -- --address "127.0.0.1:$port" "$folder/data"
else
    [ -n "${AWS_ACCESS_KEY_ID:-}" ] && [ -n "${AWS_SECRET_ACCESS_KEY:-}" ] ||
        fail "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, to the same on each node"
    secret=
    # Six drives with three of parity: any two nodes can read and write.
    for node; do
        shift
        set -- "$@" "http://$node:$port$folder/1" "http://$node:$port$folder/2"
    done
    set -- --address ":$port" "$@"
    export MINIO_CI_CD=on # Which lets the folder be on the system's own disk.
fi

ask() {
    printf 'user = "%s:%s"' "$AWS_ACCESS_KEY_ID" "$AWS_SECRET_ACCESS_KEY" |
        curl --config - --silent --fail --output /dev/null --max-time 10 --noproxy '*' \
            --aws-sigv4 aws:amz:us-east-1:s3 --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
            "$@" "http://127.0.0.1:$port/qsbx"
}
(
    until ask --head || ask --request PUT; do
        sleep 0.3
        kill -0 $$ 2>/dev/null || exit
    done
    echo "export QSBX_STORE=s3://qsbx AWS_ENDPOINT_URL=http://127.0.0.1:$port" \
        "AWS_ACCESS_KEY_ID=$AWS_ACCESS_KEY_ID${secret:+ AWS_SECRET_ACCESS_KEY=$secret}"
) &

export MINIO_ROOT_USER="$AWS_ACCESS_KEY_ID" MINIO_ROOT_PASSWORD="$AWS_SECRET_ACCESS_KEY"
export MINIO_UPDATE=off MINIO_BROWSER=off
exec minio server --quiet --certs-dir "$folder/certs" "$@" >&2
