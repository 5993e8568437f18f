#!/bin/sh
# Packs the plugins that make has built in dist/ into archives, .debs, .rpms
# and checksums. The same commit and Go release give the same bytes.
# Usage: dist.sh VERSION ARCH...
set -eu
umask 022
export LC_ALL=C TZ=UTC VERSION="$1"
shift
go=${GO:-go}
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 315532800)}
export SOURCE_DATE_EPOCH

GOBIN=$work $go install github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
$go build -buildvcs=false -o "$work/native" ./cmd/safe-ipam
rm -f dist/*.tar.gz dist/*.deb dist/*.rpm
install packaging/postinst packaging/prerm packaging/postrm "$work"

archive() { # NAME DIR
	tar -C "$2" --sort=name --mtime="@$SOURCE_DATE_EPOCH" --owner=0 --group=0 --numeric-owner \
		--mode=u+rw,go=u-w,a-s --format=gnu -cf "$work/archive.tar" .
	gzip -n <"$work/archive.tar" >"dist/$1.tar.gz"
}

package() { # ARCH FILE, whose extension says which kind
	(cd "$work/$1" && ARCH=$1 "$work/nfpm" package --config "$root/packaging/nfpm.yaml" --target "$root/dist/$2")
}

for arch in "$@"; do
	stage=$work/$arch
	mkdir -p "$stage/completions" "$stage/docs"
	install "dist/plugin-$arch/rootfs/safe-ipam" "$stage"
	ln -s safe-ipam "$stage/docker-ipam"
	install -m 644 README.md CHANGELOG.md LICENSE packaging/*.service packaging/alerts.yml packaging/cloud-init.yaml "$stage"
	cp -R --no-preserve=mode packaging/ansible "$stage"
	install -m 644 docs/*.md "$stage/docs"
	install -m 644 packaging/default "$stage/safe-ipam.default"
	install -m 644 packaging/agent-default "$stage/safe-ipam-agent.default"
	for shell in bash fish zsh; do
		"$work/native" completion $shell >"$stage/completions/safe-ipam.$shell"
	done
	find "$work" -exec touch -h -d "@$SOURCE_DATE_EPOCH" {} +

	archive "safe-ipam-plugin_${VERSION}_linux_$arch" "dist/plugin-$arch"
	archive "safe-ipam-agent-plugin_${VERSION}_linux_$arch" "dist/agent-$arch"
	archive "safe-ipam_${VERSION}_linux_$arch" "$stage"
	package "$arch" "safe-ipam_${VERSION}_$arch.deb"
	package "$arch" "safe-ipam_${VERSION}_$arch.rpm"
done
cd dist
sha256sum -- *.tar.gz *.deb *.rpm >SHA256SUMS
