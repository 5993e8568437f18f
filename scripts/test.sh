#!/bin/sh
# Runs all three tiers of tests, or those that can run here. With CI set, a tier
# that cannot run fails.
set -eu
go=${GO:-go}
scripts/packages.sh test

race=-race
if [ -z "${CI:-}" ] && [ "$($go env CGO_ENABLED)" != 1 ]; then
	echo "Left out: the race detector, which needs a C compiler."
	race=
fi
# The tiers take turns, and most of their tests wait for a daemon.
$go test $race -count=1 -p 1 -parallel 4 -timeout 80m ./...
$go run ./test/tiers
