#!/bin/sh
# Makes the disk, the kernel and the SSH key of the machine that test/vm boots. It takes root.
# Usage: vm-image.sh SUITE DIR
set -eu
PATH=$PATH:/usr/sbin:/sbin
suite=$1 dir=$2
mkdir -p "$dir.new"
root=$(mktemp -d "$dir.new/root.XXXXXX")
trap 'rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"

packages="linux-image-cloud-amd64 systemd-sysv systemd-resolved udev dbus-user-session libpam-systemd apparmor openssh-server cloud-init
	docker.io iptables iproute2 procps curl busybox-static wireguard-tools rootlesskit slirp4netns uidmap rpm"
[ "$suite" = bookworm ] || packages="$packages docker-cli"
mmdebstrap --quiet --variant=apt --include="$packages" "$suite" "$root"

rm -f "$dir.new/key" "$dir.new/key.pub"
ssh-keygen -q -t ed25519 -N '' -C '' -f "$dir.new/key"
install -D -m 600 "$dir.new/key.pub" "$root/root/.ssh/authorized_keys"
echo vm >"$root/etc/hostname"
printf '127.0.0.1 localhost vm\n' >"$root/etc/hosts"
echo '/dev/vda / ext4 defaults 0 0' >"$root/etc/fstab"
ln -sf ../run/systemd/resolve/stub-resolv.conf "$root/etc/resolv.conf"
cat >"$root/etc/systemd/network/uplink.network" <<-END
	[Match]
	Name=eth0
	[Network]
	Address=192.168.1.20/24
	Gateway=192.168.1.1
	DNS=10.53.0.53
	LinkLocalAddressing=no
END
systemctl --quiet --root "$root" enable systemd-networkd systemd-resolved
systemctl --quiet --root "$root" mask apt-daily.timer apt-daily-upgrade.timer fstrim.timer e2scrub_all.timer e2scrub_reap.service
touch "$root/etc/cloud/cloud-init.disabled" # until a test has its own data for it
chroot "$root" useradd --create-home --shell /bin/sh dev

cp "$root"/boot/vmlinuz-* "$dir.new/kernel"
cp "$root"/boot/initrd.img-* "$dir.new/initrd"
rm -f "$dir.new/disk"
mkfs.ext4 -q -m 0 -d "$root" "$dir.new/disk" 4G
rm -rf --one-file-system "$root" "$dir"
mv "$dir.new" "$dir"
