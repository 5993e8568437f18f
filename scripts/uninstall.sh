#!/bin/sh
# Removes the plugin and its state, unless a network still needs them. Docker's
# own guard misses the bare name, and every name after a daemon restart.
set -eu
name=safe-ipam:v1

networks=$(docker network ls --quiet)
# shellcheck disable=SC2086 # one argument for each id
drivers=$(docker network inspect --format '{{.IPAM.Driver}} {{.Name}}' $networks)
users=$(printf '%s\n' "$drivers" | sed -nE 's/^safe-ipam(:v1)? /  /p')
if [ -n "$users" ]; then
	printf '%s\n%s\n%s\n' "These networks use safe-ipam, and their containers could not start without it:" \
		"$users" "Remove them first, with 'docker network rm' or 'docker compose down'." >&2
	exit 1
fi

if ! enabled=$(docker plugin inspect --format '{{.Enabled}}' $name 2>/dev/null); then
	echo "$name is not installed."
	exit 0
fi
if [ "$enabled" = true ]; then docker plugin disable --force $name >/dev/null; fi
docker plugin rm --force $name >/dev/null
echo "$name and its state are removed."
