#!/bin/sh
# Builds safe-ipam with the Dockerfile, and copies it into DIR.
# Usage: build-in-docker.sh GO_IMAGE VERSION COMMIT DIR
set -eu
image=safe-ipam-rootfs
echo "Go is not installed, so safe-ipam is built in $1."
docker build --build-arg GO_IMAGE="$1" --build-arg VERSION="$2" --build-arg COMMIT="$3" --tag $image .
container=$(docker create --network none $image)
trap 'docker rm "$container" >/dev/null; docker rmi $image >/dev/null' EXIT
mkdir -p "$4"
docker cp "$container:/safe-ipam" "$4/safe-ipam"
