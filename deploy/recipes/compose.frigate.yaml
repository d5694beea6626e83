# Added to compose.yaml: Frigate's own image. Its config.yml needs what frigate.yml has.
services:
  frigate:
    image: ${FRIGATE_IMAGE:?the image that Frigate's documentation names, 0.17 or later}
    shm_size: ${FRIGATE_SHM_SIZE:-512mb}
    volumes:
      - socket:/run/pillion:ro
      - ${FRIGATE_CONFIG:?the folder that has its config.yml}:/config
      - ${FRIGATE_MEDIA:?the folder for its recordings}:/media/frigate
      - /etc/localtime:/etc/localtime:ro
    tmpfs: ["/tmp/cache:size=1g"]
    ports: ["${FRIGATE_ADDRESS:-127.0.0.1:8971}:8971"]
    # It never repeats a first handshake that has failed.
    depends_on:
      pillion: { condition: service_healthy }
    restart: unless-stopped
    stop_grace_period: 30s
