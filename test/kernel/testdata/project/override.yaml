networks:
  back:
    ipam:
      config: !override
        - subnet: 192.168.0.0/16
