# The host's default gateway is this project's own service.
version: "2.4"
services:
  gateway:
    image: busybox:lab
    command: sleep 900
    stop_grace_period: 0s
    networks: { out: { ipv4_address: 172.20.0.50 } }
networks:
  out:
    ipam:
      driver: safe-ipam
      config: [{ subnet: 172.20.0.0/24 }]
