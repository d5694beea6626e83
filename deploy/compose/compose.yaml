# The containers share nothing but the socket's folder.
name: pillion

x-confined: &confined
  read_only: true
  network_mode: none
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-build: &build
  context: ../..
  args: [BASE, ROCM_BASE, BUILDER, DIST, MIGRAPHX]

x-app: &app
  <<: *confined
  init: true
  environment:
    PILLION_SOCKET: /run/pillion/pillion.sock
    FRAME_MIB: ${FRAME_MIB:-1}
  volumes:
    - socket:/run/pillion:ro
  depends_on: [pillion]

services:
  pillion:
    <<: *confined
    build: { <<: *build, target: cpu }
    volumes:
      - socket:/run/pillion
      - cache:/var/cache/pillion
      - .:/etc/pillion:ro
    tmpfs: [/tmp]
    restart: unless-stopped
    # It takes up to 35 s to answer what it has accepted.
    stop_grace_period: 40s

  c-app:
    <<: *app
    build: { <<: *build, target: example-c }
    user: "1001:1001"

  python-app:
    <<: *app
    build: { <<: *build, target: example-python }
    user: "1002:1002"

volumes:
  socket:
  cache:
