#!/bin/sh
# Runs the tests on plain values. With "all", it goes on to those on a real kernel and a real daemon.
set -eu
go=${GO:-go}
[ "${1:-}" != all ] || scripts/packages.sh test

race=-race
if [ -z "${CI:-}" ] && [ "$($go env CGO_ENABLED)" != 1 ]; then
	echo "Left out: the race detector, which needs a C compiler."
	race=
fi

# A race ends the run, so that its report comes last. Otherwise it would fail every test that waits for a daemon.
export GORACE="halt_on_error=1 ${GORACE:-}"

# shellcheck disable=SC2046 # one argument for each package
$go test $race $($go list ./... | grep -v -e /test/kernel -e /test/engine -e /test/vm)
[ "${1:-}" != all ] || $go test $race -count=1 -p 1 -parallel 4 -timeout 60m ./test/kernel ./test/engine
