#!/bin/sh
# Publishes dist/plugin-ARCH and dist/agent-ARCH. A plugin cannot be installed from
# a manifest list, so each architecture has its own tag.
# Usage: push.sh REGISTRY TAG ARCH...
set -eu
registry=$1 tag=$2
shift 2

push() { # NAME DIR ARCH
	reference=$registry/$1:$tag-$3
	scripts/create-plugin.sh "$reference" "dist/$2-$3"
	status=0
	docker plugin push "$reference" || status=$?
	docker plugin rm "$reference" >/dev/null
	[ $status = 0 ] || exit $status
	echo "Install with: docker plugin install --alias $1:v1 $reference"
}

for arch in "$@"; do
	push safe-ipam plugin "$arch"
	push safe-ipam-agent agent "$arch"
done
