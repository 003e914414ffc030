#!/bin/sh
# Unpacks Debian's nats-server, without root, as FOLDER/usr/sbin/nats-server.
#
#   get-nats-server.sh FOLDER          this machine's own package, unless it has a server already
#   get-nats-server.sh FOLDER SUITE    the package of another Debian suite, such as trixie or sid
set -eu
folder=$1
suite=${2:-}

if [ -x "$folder/usr/sbin/nats-server" ]; then
    exit 0
fi
if [ -z "$suite" ]; then
    if [ -n "${NATS_SERVER:-}" ] || command -v nats-server >/dev/null || [ -x /usr/sbin/nats-server ]; then
        exit 0
    fi
fi
if ! command -v apt-get >/dev/null; then
    echo "The tests need nats-server 2.9 or newer, on PATH or named by NATS_SERVER." >&2
    echo "On macOS: brew install nats-server. Elsewhere: take a release of nats-io/nats-server." >&2
    exit 1
fi

mkdir -p "$folder"
cd "$folder"
rm -rf download
mkdir -p download/lists/partial download/cache download/no-sources
cd download
# With package lists of its own, since those of a fresh machine may be empty or stale.
set -- -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" -o APT::Sandbox::User="$(id -un)"
if [ -n "$suite" ]; then
    . /etc/os-release
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
        "Release: ${VERSION_CODENAME:-}" "Component: main" | head -n 1)
    if [ "$ID" != debian ] || [ -z "$mirror" ]; then
        echo "This machine's apt settings name no Debian mirror to take $suite's nats-server from." >&2
        echo "Take a release of nats-io/nats-server, and name it with NATS_SERVER." >&2
        exit 1
    fi
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >sources.list
    set -- "$@" -o Dir::Etc::SourceList="$PWD/sources.list" -o Dir::Etc::SourceParts="$PWD/no-sources"
fi
apt-get "$@" update
apt-get "$@" download nats-server
dpkg -x nats-server_*.deb unpacked
cd ..
rm -rf usr
mv download/unpacked/usr .  # last, so that a run that was cut short leaves no half of a server
rm -r download
