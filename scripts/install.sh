#!/bin/sh
# Installs the plugin in DIR as safe-ipam:v1, or upgrades it, and sets each
# SETTING from the environment variable of that name.
# Usage: install.sh DIR [SETTING...]
#
# `docker plugin upgrade` needs a registry, and `docker plugin rm` deletes the
# state. So the state is copied out and back in, through the Engine API alone,
# which needs neither root nor the engine's own machine. The copy stays until
# the new plugin runs, and a run that was interrupted resumes from it.
set -eu
dir=$1
shift
name=safe-ipam:v1
courier=safe-ipam-upgrade
engine=$(docker info --format '{{.ID}}')
saved=.upgrade/$(printf %s "$engine" | tr -cd 'A-Za-z0-9')

inspect() { docker plugin inspect --format "$1" $name; }
installed() { inspect '{{.ID}}' >/dev/null 2>&1; }
enabled() { [ "$(inspect '{{.Enabled}}')" = true ]; }

# open_state makes the plugin's state visible to `docker cp` as $courier:/state.
# The container is never started.
open_state() {
	docker rm $courier >/dev/null 2>&1 || true
	docker create --name $courier --network none \
		--volume "$(docker info --format '{{.DockerRootDir}}')/plugins/$(inspect '{{.ID}}')/propagated-mount:/state" \
		$courier none >/dev/null
}

finish() {
	status=$?
	docker rm $courier >/dev/null 2>&1 || true
	docker rmi $courier >/dev/null 2>&1 || true
	[ $status = 0 ] && return
	if [ -e "$saved/complete" ]; then
		echo "The upgrade stopped half-way. The state is safe in $saved; run 'make install' again to finish." >&2
	elif [ "${was_enabled:-}" ] && ! enabled; then
		docker plugin enable $name >&2
	fi
}
trap finish EXIT
trap 'exit 1' HUP INT TERM

# A plugin that runs has state newer than any copy.
if installed && enabled; then
	was_enabled=yes
	rm -rf "$saved"
fi
if installed || [ -e "$saved/complete" ]; then
	docker image inspect $courier >/dev/null 2>&1 || tar -c -T /dev/null | docker import - $courier >/dev/null
fi

if installed && [ ! -e "$saved/complete" ]; then
	echo "Upgrading $name. Running containers are not disturbed."
	rm -rf "$saved"
	(umask 077 && mkdir -p "$saved/state" "$saved/settings")
	count=$(inspect '{{len .Settings.Env}}')
	while [ "$count" -gt 0 ]; do
		count=$((count - 1))
		inspect "{{index .Settings.Env $count}}" >"$saved/settings/$count"
	done
	open_state
	if enabled; then docker plugin disable --force $name >/dev/null; fi
	docker cp $courier:/state/. "$saved/state" >/dev/null
	touch "$saved/complete"
	sync "$saved" "$saved"/state/* "$saved"/settings/* 2>/dev/null || sync
fi
if installed; then
	docker rm $courier >/dev/null 2>&1 || true
	docker plugin rm --force $name >/dev/null
fi

"$(dirname "$0")/create-plugin.sh" $name "$dir"

if [ -e "$saved/complete" ]; then
	open_state
	docker cp "$saved/state/." $courier:/state >/dev/null
	for file in "$saved"/settings/*; do
		setting=$(cat "$file")
		if [ -n "${setting#*=}" ]; then docker plugin set $name "$setting"; fi
	done
fi
for setting in "$@"; do
	docker plugin set $name "$setting=$(printenv "$setting")"
done
docker plugin enable $name >/dev/null
rm -rf "$saved"
rmdir .upgrade 2>/dev/null || true
echo "$name is enabled. Try: docker network create --ipam-driver safe-ipam demo"
echo "For doctor, status and repair: make build && sudo install build/safe-ipam /usr/local/bin/"
