# The daemon. Add compose.frigate.yaml, compose.immich.yaml or both; docs/frigate.md has the steps.
name: pillion-recipes

services:
  pillion:
    build:
      context: ../..
      args: [BASE, ROCM_BASE, BUILDER, DIST, MIGRAPHX]
      target: cpu
    read_only: true
    network_mode: none
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    volumes:
      - socket:/run/pillion
      - cache:/var/cache/pillion
      - ./pillion.toml:/etc/pillion/pillion.toml:ro
    restart: unless-stopped
    # It takes up to 35 s to answer what it has accepted.
    stop_grace_period: 40s

volumes:
  socket:
  cache:
