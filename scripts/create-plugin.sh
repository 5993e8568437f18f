#!/bin/sh
# docker plugin create, with patience. The engine collects a removed plugin's
# blobs in the background, and until then refuses the same ones again.
# Usage: create-plugin.sh NAME DIR
set -eu
tries=0
until failure=$(docker plugin create "$1" "$2" 2>&1); do
	tries=$((tries + 1))
	case $tries:$failure in
	[1-5]:*"already exists"*) sleep 1 ;;
	*) echo "$failure" >&2 && exit 1 ;;
	esac
done
