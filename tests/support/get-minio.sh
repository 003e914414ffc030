#!/bin/sh
# Installs conda-forge's MinIO, without root, as FOLDER/bin/minio.
#
#   get-minio.sh FOLDER
set -eu
folder=$1

if [ -x "$folder/bin/minio" ]; then
    exit 0
fi
if ! command -v micromamba >/dev/null; then
    echo "This takes MinIO from conda-forge with micromamba, which is not on PATH." >&2
    echo "Install micromamba, or get MinIO in another way and name it with MINIO_SERVER." >&2
    exit 1
fi

mkdir -p "$folder"
cd "$folder"
rm -rf download
micromamba create --quiet --yes --root-prefix "$PWD/download" --prefix "$PWD/download/unpacked" \
    --override-channels --channel conda-forge minio-server
mkdir -p bin
mv download/unpacked/bin/minio bin/  # last, so that a run that was cut short leaves no half of a server
rm -rf download
