#!/bin/sh
# Prints the version of the checkout, in a form that a .deb and an .rpm can carry.
set -eu
if described=$(git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null); then
	echo "${described#v}" | sed -E 's/-([0-9]+)-g/+\1.g/; s/-dirty$/.dirty/; s/^([0-9.]+)\.dirty$/\1+dirty/'
elif described=$(git describe --always --abbrev=12 --exclude '*' --dirty=.dirty 2>/dev/null); then
	echo "0.0.0+g$described"
else
	echo 0.0.0
fi
