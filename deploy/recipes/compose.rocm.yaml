# Added to compose.yaml, the daemon gets the AMD GPUs.
services:
  pillion:
    build: { target: rocm }
    devices: [/dev/kfd, /dev/dri]
    # The host's numbers, since the image may have others under those names.
    group_add:
      - ${VIDEO_GID:?the number of the group video}
      - ${RENDER_GID:?the number of the group that owns /dev/kfd}
