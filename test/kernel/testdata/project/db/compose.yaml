networks:
  db:
    ipam:
      config:
        - subnet: 10.40.0.0/16
