# This describes both the .deb and the .rpm. scripts/dist.sh runs nfpm in the directory that becomes the tarball.
name: safe-ipam
arch: ${ARCH}
version: ${VERSION}
version_schema: none
section: admin
maintainer: The safe-ipam authors
license: Apache-2.0
description: |-
  IPAM driver that keeps Docker networks off the ranges that the host uses
  Holds the command line, which is also "docker ipam", and systemd units that
  run the driver and the agent as host processes. Neither is enabled by default.
overrides:
  deb:
    depends: [init-system-helpers]
rpm:
  buildhost: localhost
contents:
  - {src: safe-ipam, dst: /usr/bin/safe-ipam}
  - {src: /usr/bin/safe-ipam, dst: /usr/libexec/docker/cli-plugins/docker-ipam, type: symlink}
  - {src: safe-ipam.service, dst: /usr/lib/systemd/system/safe-ipam.service}
  - {src: safe-ipam.default, dst: /etc/default/safe-ipam, type: config|noreplace}
  - {src: safe-ipam-agent.service, dst: /usr/lib/systemd/system/safe-ipam-agent.service}
  - {src: safe-ipam-agent.default, dst: /etc/default/safe-ipam-agent, type: config|noreplace}
  - {dst: /usr/share/safe-ipam, type: dir}
  - {src: alerts.yml, dst: /usr/share/safe-ipam/alerts.yml}
  - {src: cloud-init.yaml, dst: /usr/share/safe-ipam/cloud-init.yaml}
  - {src: ansible, dst: /usr/share/safe-ipam/ansible, type: tree}
  - {src: completions/safe-ipam.bash, dst: /usr/share/bash-completion/completions/safe-ipam}
  - {src: completions/safe-ipam.fish, dst: /usr/share/fish/vendor_completions.d/safe-ipam.fish}
  - {src: completions/safe-ipam.zsh, dst: /usr/share/zsh/vendor-completions/_safe-ipam}
  - {dst: /usr/share/doc/safe-ipam, type: dir}
  - {dst: /usr/share/doc/safe-ipam/docs, type: dir}
  - {src: README.md, dst: /usr/share/doc/safe-ipam/README.md}
  - {src: CHANGELOG.md, dst: /usr/share/doc/safe-ipam/CHANGELOG.md}
  - {src: docs/*.md, dst: /usr/share/doc/safe-ipam/docs/}
  - {src: LICENSE, dst: /usr/share/doc/safe-ipam/copyright}
scripts:
  postinstall: ../postinst
  preremove: ../prerm
  postremove: ../postrm
