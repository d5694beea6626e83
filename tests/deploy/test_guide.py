"""The sidecar guide, on base images that are made here."""

import re
import shlex

import containers
from containers import ROOT, docker
from manual import follow, samples_of

GUIDE = "docs/guides/sidecar.md"
# The test must not touch a reader's own image, container or volume.
NAMES = re.compile(r"(?<=--tag )pillion|pillion(?= serve)|\b(?:sidecar|my-app|pillion-socket)\b")


def test_another_container_reaches_the_model(has_docker, tmp_path):
    arguments = [f"--build-arg={key}={it}" for key, it in containers.build_arguments().items()]

    def edit(code):
        code = NAMES.sub(r"pillion-test-guide-\g<0>", code)
        return re.sub(r" \.$", " " + shlex.join([*arguments, str(ROOT)]), code, flags=re.M)

    environment = containers.with_plugins()
    try:
        (printed,) = follow(
            GUIDE, tmp_path, edit=edit, env=environment, timeout=containers.BUILD_PATIENCE
        )
    finally:
        docker("rm", "--force", "--volumes", "pillion-test-guide-sidecar", check=False)
        docker("volume", "rm", "pillion-test-guide-pillion-socket", check=False)
    (shown,) = [it.code for _, it in samples_of(GUIDE) if it.language == "text"]
    assert shown.splitlines()[0] in printed.splitlines()
