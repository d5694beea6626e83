# Gives the daemon, and only the daemon, the ROCm image and a GPU from AMD's device plugin.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - { name: pillion, newName: pillion-rocm }
# A GPU that is named must work. Without `--devices`, the daemon would serve from the CPU, and be ready.
patches:
  - target: { name: pillion-sidecar }
    patch: |
      - { op: add, path: /spec/template/spec/initContainers/0/resources/limits, value: { amd.com/gpu: 1 } }
      - { op: add, path: /spec/template/spec/initContainers/0/args/-, value: --devices=0 }
  - target: { kind: Deployment|DaemonSet|Job, name: pillion|pillion-service|pillion-compile }
    patch: |
      - { op: add, path: /spec/template/spec/containers/0/resources/limits, value: { amd.com/gpu: 1 } }
      - { op: add, path: /spec/template/spec/containers/0/args/-, value: --devices=0 }
  - target: { kind: ServingRuntime }
    patch: |
      - { op: add, path: /spec/containers/0/resources/limits, value: { amd.com/gpu: 1 } }
      - { op: add, path: /spec/containers/0/args/-, value: --devices=0 }
  # The nodes' groups `video` and `render`, which own the devices. The second differs between systems.
  - target: { kind: Deployment|DaemonSet|Job }
    patch: |
      - { op: add, path: /spec/template/spec/securityContext/supplementalGroups, value: [44, 109] }
