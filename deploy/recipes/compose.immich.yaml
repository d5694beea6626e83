# Added to compose.yaml: Immich's own image for the CPU, in place of the service of this name in
# Immich's Compose file. Its server finds it by that name.
services:
  immich-machine-learning:
    image: ${IMMICH_ML_IMAGE:?the image of this service in Immich's Compose file, with no suffix for a GPU}
    command: [/opt/pillion/bin/pillion, run, --, python, -m, immich_ml]
    environment:
      PILLION_SOCKET: /run/pillion/pillion.sock
      # The image has the first.
      PYTHONPATH: /usr/src:/opt/pillion/python
    volumes:
      - socket:/run/pillion:ro
      - client:/opt/pillion:ro
      - immich-models:/cache
    networks: [immich]
    depends_on:
      pillion: { condition: service_healthy }
      client: { condition: service_completed_successfully }
    restart: unless-stopped

  # It fills its volume with the program and the Python package, and ends.
  client:
    build:
      context: ../..
      args: [BASE, ROCM_BASE, BUILDER, DIST]
      target: client
    read_only: true
    network_mode: none
    cap_drop: [ALL]
    volumes:
      - client:/client

  pillion:
    volumes:
      # At the same path, for models whose weights lie in files of their own.
      - immich-models:/cache:ro

networks:
  immich:
    name: ${IMMICH_NETWORK:-immich_default}
    external: true

volumes:
  client:
  immich-models:
