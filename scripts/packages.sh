#!/bin/sh
# Installs the Debian or Ubuntu packages that the lab lacks, if run as root.
# Usage: packages.sh demo|test|vm
set -eu
PATH=$PATH:/usr/sbin:/sbin
missing=
need() { command -v "$1" >/dev/null || missing="$missing $2"; }

need ip iproute2
need iptables iptables
if [ "$1" = vm ]; then
	need qemu-system-x86_64 qemu-system-x86
	need qemu-img qemu-utils
	need mmdebstrap 'mmdebstrap debian-archive-keyring'
	need mkfs.ext4 e2fsprogs
	need ssh openssh-client
	need ansible-playbook ansible-core
	need systemctl systemd
	need git git
else
	need "${DOCKERD:-dockerd}" docker.io
	need docker docker-cli
	# The lab's only image is this one file, so it must be static.
	if ! command -v busybox >/dev/null || ldd "$(command -v busybox)" >/dev/null 2>&1; then
		missing="$missing busybox-static"
	fi
fi
if [ "$1" = test ]; then
	need docker-registry docker-registry
	need nft nftables
	need conntrack conntrack
	need ipset ipset
	need vtysh frr
	need git git
	need setfacl acl
	need pkill procps
	need /usr/bin/time time
	need systemd-analyze systemd
	need prometheus prometheus
	need promtool promtool
	need rpm rpm
	need gcc 'gcc libc6-dev' # for the race detector
	docker compose version >/dev/null 2>&1 || need docker-compose docker-compose
fi
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
	echo "These packages are missing, and only root on Debian or Ubuntu can have them installed:$missing" >&2
	exit 0
fi
echo "Installing the packages that the lab needs:$missing"
apt-get update -qq

available() { apt-cache policy "$1" | grep -q 'Candidate: [0-9]'; }
packages=
for package in $missing; do
	if [ "$package" = docker-cli ] && ! available docker-cli; then package=docker.io; fi
	if [ "$package" = promtool ] && ! available promtool; then package=prometheus; fi
	if [ "$package" = docker-compose ] && available docker-compose-v2; then package=docker-compose-v2; fi
	packages="$packages $package"
done

# The lab starts its own daemons, so the packages' services are neither started
# now nor left to start at boot.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
	trap 'rm -f $policy' EXIT
	trap 'exit 1' HUP INT TERM
	printf '#!/bin/sh\nexit 101\n' >$policy
	chmod +x $policy
fi
services=
command -v dockerd >/dev/null || services="docker.service docker.socket"
command -v containerd >/dev/null || services="$services containerd.service"
command -v docker-registry >/dev/null || services="$services docker-registry.service"
command -v vtysh >/dev/null || services="$services frr.service"
command -v prometheus >/dev/null || services="$services prometheus.service"
# shellcheck disable=SC2086 # one argument for each package
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $packages >/dev/null
for service in $services; do
	systemctl disable "$service" >/dev/null 2>&1 || true
done
