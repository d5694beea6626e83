# Added to compose.yaml, the containers share /dev/shm too, and the applications use named regions.
# A volume outlives a restart of the daemon's container, where its IPC namespace would not.
services:
  pillion:
    volumes: [shm:/dev/shm]
  c-app:
    volumes: [shm:/dev/shm]
    environment: { REGION_NAME: c-app }
  python-app:
    volumes: [shm:/dev/shm]
    environment: { REGION_NAME: python-app }

volumes:
  shm:
    driver_opts: { type: tmpfs, device: tmpfs, o: "size=${SHM_SIZE:-1g},mode=1777" }
