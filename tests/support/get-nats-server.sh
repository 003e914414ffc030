#!/bin/sh
# The tests need a real nats-server. If there is none, unpack Debian's under $1, without root.
set -eu
if [ -n "${NATS_SERVER:-}" ] || command -v nats-server >/dev/null || [ -x /usr/sbin/nats-server ]; then
    exit 0
fi
if ! command -v apt-get >/dev/null; then
    echo "The tests need nats-server 2.9 or newer, on PATH or named by NATS_SERVER." >&2
    echo "On macOS: brew install nats-server. Elsewhere: take a release of nats-io/nats-server." >&2
    exit 1
fi
mkdir -p "$1/lists/partial" "$1/cache"
cd "$1"
# With package lists of its own, since those of a fresh machine may be empty or stale.
set -- -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" -o APT::Sandbox::User="$(id -un)"
apt-get "$@" update
apt-get "$@" download nats-server
dpkg -x nats-server_*.deb .
rm -r lists cache nats-server_*.deb
