#cloud-config
# Protects a new machine. Its image, or an earlier command of runcmd, must provide safe-ipam.
write_files:
  - path: /etc/safe-ipam/settings.conf
    content: |
      # The site uses all of 10.0.0.0/8, and keeps one block of it for Docker.
      EXCLUDE=10.0.0.0/8
      EXCLUDE_EXCEPT=10.200.0.0/16
      POOLS=10.200.0.0/16
  - path: /etc/safe-ipam/ranges.d/offices.txt
    content: |
      172.22.0.0/16   Berlin office
      192.168.16.0/20 Lyon office
runcmd:
  # The plan and the result go to /var/log/cloud-init-output.log. Docker need not be installed yet.
  - safe-ipam protect --check --json || safe-ipam protect --yes --json
