#!/bin/sh
# Publishes dist/plugin-ARCH as REFERENCE-ARCH. A plugin cannot be installed from
# a manifest list, so each architecture has its own tag.
# Usage: push.sh REFERENCE ARCH...
set -eu
reference=$1
shift
for arch in "$@"; do
	scripts/create-plugin.sh "$reference-$arch" "dist/plugin-$arch"
	status=0
	docker plugin push "$reference-$arch" || status=$?
	docker plugin rm "$reference-$arch" >/dev/null
	[ $status = 0 ] || exit $status
	echo "Install with: docker plugin install --alias safe-ipam:v1 $reference-$arch"
done
