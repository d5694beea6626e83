"""deploy/kubernetes, against a real API server with no nodes, and its containers in Docker."""

import contextlib
import json
import socket
import subprocess

import containers
import pytest
import yaml
from containers import CONFINED, ROOT, TOOLS, docker, eventually, run, started

BASES = sorted(path.name for path in (ROOT / "deploy/kubernetes/base").iterdir())
DAEMONS = "pillion", "kserve-container"
GPU = "amd.com/gpu"
# It takes any fields, so a runtime's containers are checked as a pod's.
RUNTIMES = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: servingruntimes.serving.kserve.io }
spec:
  group: serving.kserve.io
  scope: Namespaced
  names: { kind: ServingRuntime, plural: servingruntimes }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: { openAPIV3Schema: { type: object, x-kubernetes-preserve-unknown-fields: true } }
"""


@contextlib.contextmanager
def server(folder, program, *flags):
    with (
        (folder / f"{program}.log").open("w") as log,
        subprocess.Popen([TOOLS / program, *flags], cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, store, peers = (it.getsockname()[1] for it in sockets)
    store, peers = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peers}"
    run("openssl", "genrsa", "-out", folder / "key")
    (folder / "tokens").write_text("secret,admin,admin,system:masters\n")
    etcd = (
        f"--listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peers}"
    )
    api = f"""
        --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=.
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --token-auth-file=tokens
        --service-account-key-file=key --service-account-signing-key-file=key
        --service-account-issuer=test --disable-admission-plugins=ServiceAccount
    """

    def kubectl(*arguments, **options):
        flags = f"--server=https://127.0.0.1:{port}", "--token=secret", "--kubeconfig=/dev/null"
        flags += f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache"
        return run(TOOLS / "kubectl", *flags, *arguments, **options)

    with server(folder, "etcd", *etcd.split()), server(folder, "kube-apiserver", *api.split()):
        eventually(lambda: not kubectl("get", "--raw=/readyz", check=False).returncode)
        kubectl("create", "--filename=-", input=RUNTIMES)
        eventually(lambda: not kubectl("get", "servingruntimes", check=False).returncode)
        for level in "restricted", "privileged":
            kubectl("create", "namespace", level)
            kubectl("label", "namespace", level, f"pod-security.kubernetes.io/enforce={level}")
        yield kubectl


def pod_of(path):
    built = run(TOOLS / "kubectl", "kustomize", ROOT / "deploy/kubernetes" / path).stdout
    (spec,) = (it["spec"] for it in yaml.safe_load_all(built) if it["kind"] != "Service")
    if "template" in spec:
        return spec["template"]["spec"]
    return {key: spec[key] for key in ("containers", "volumes")}


def all_containers(pod):
    return pod.get("initContainers", []) + pod["containers"]


def create(kubectl, level, *arguments, **options):
    flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors", f"--namespace={level}"
    return kubectl("create", *flags, *arguments, **options)


def create_pod(kubectl, level, spec, **options):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    return create(kubectl, level, "--filename=-", input=json.dumps(pod), **options)


@pytest.mark.parametrize("kind", ["base", "rocm"])
@pytest.mark.parametrize("name", BASES)
def test_the_api_server_takes_it_and_its_pod(kubectl, kind, name):
    level = "privileged" if name == "daemonset" else "restricted"
    create(kubectl, level, f"--kustomize={ROOT}/deploy/kubernetes/{kind}/{name}")
    pod = pod_of(f"{kind}/{name}")
    create_pod(kubectl, level, pod)
    for container in all_containers(pod):
        has_gpu = kind == "rocm" and container["name"] in DAEMONS
        assert container.get("resources", {}).get("limits", {}).get(GPU) == (has_gpu or None)
        assert container["image"] == "pillion-rocm" or not has_gpu
        # With it, a daemon whose GPU is unusable does not start.
        assert ("--devices=0" in container.get("args", [])) == has_gpu


def test_the_api_server_refuses_what_it_should(kubectl):
    refusal = create_pod(kubectl, "restricted", pod_of("base/daemonset"), check=False).stderr
    assert "violates PodSecurity" in refusal and "hostPath" in refusal
    misspelt = pod_of("base/sidecar") | {"volume": []}
    assert "unknown field" in create_pod(kubectl, "restricted", misspelt, check=False).stderr


@pytest.mark.parametrize("name", sorted(set(BASES) - {"compile"}))
def test_the_daemons_container_passes_its_probes(image, models, tmp_path, name):
    pod = pod_of(f"base/{name}")
    (spec,) = (it for it in all_containers(pod) if it["name"] in DAEMONS)
    ports = {port["name"]: port["containerPort"] for port in spec.get("ports", [])}
    probes = [probe["httpGet"] for key, probe in spec.items() if key.endswith("Probe")]
    assert probes
    token = tmp_path / "token"
    token.write_text("word")
    token.chmod(0o644)
    secrets = [volume["name"] for volume in pod["volumes"] if "secret" in volume]
    mounts = [mount["mountPath"] for mount in spec["volumeMounts"] if mount["name"] in secrets]
    volumes = [f"--volume={token}:{folder}/token:ro" for folder in mounts]
    volumes.append(f"--volume={models}:{spec['args'][1]}:ro")
    # With no network, its every address is on loopback.
    with started(*CONFINED, *volumes, image, *spec["args"]) as it:

        def status_line(port, path):
            script = f"""exec 3<>/dev/tcp/127.0.0.1/{ports.get(port, port)}
                printf 'GET {path} HTTP/1.0\\r\\n\\r\\n' >&3; head -n 1 <&3"""
            return docker("exec", it, "bash", "-c", script).stdout

        containers.wait_until_ready(it)
        assert "double" in docker("exec", it, "pillion", "status").stdout
        for probe in probes:
            assert " 200 " in status_line(probe["port"], probe["path"])
        for flag in spec["args"]:
            if flag.startswith("--http="):
                assert " 401 " in status_line(flag.rpartition(":")[2], "/v2/models")
