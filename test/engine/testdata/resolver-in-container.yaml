# The host's name server is this project's own service.
version: "2.4"
services:
  dns:
    image: busybox:lab
    command: sleep 900
    stop_grace_period: 0s
    networks: { lookups: { ipv4_address: 172.20.0.2 } }
networks:
  lookups:
    ipam:
      driver: safe-ipam
      config: [{ subnet: 172.20.0.0/24 }]
