# Сеть, 网络, δίκτυο
include:
  - db/compose.yaml
x-pinned: &pinned
  ipam:
    config:
      - subnet: ${FRONT}
services:
  web:
    image: busybox:lab
    env_file: absent.env
    networks: [default, front, back, lan, safe, theirs, db]
networks:
  front:
    <<: *pinned
    name: сеть
  back:
    ipam:
      config:
        - subnet: 10.41.0.0/24
  lan:
    driver: macvlan
    ipam:
      config:
        - subnet: 192.168.1.0/24
  safe:
    ipam:
      driver: safe-ipam
  theirs:
    external: true
