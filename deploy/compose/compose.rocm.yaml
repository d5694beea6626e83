# Added to compose.yaml, the daemon gets the AMD GPUs.
x-gpus: &gpus
  devices: [/dev/kfd, /dev/dri]
  # The host's numbers, since the image may have others under those names.
  group_add:
    - ${VIDEO_GID:?the number of the group video}
    - ${RENDER_GID:?the number of the group that owns /dev/kfd}

services:
  pillion:
    <<: *gpus
    build: { target: rocm }

  # Only an application that has tensors on a GPU needs the devices, and HIP in its image. One that
  # shares them by IPC handle needs the rest too.
  #
  # my-app:
  #   <<: *gpus
  #   network_mode: service:pillion  # for the dma-buf mode
  #   pid: service:pillion           # a handle cannot be opened by a process of the same id
