import os
import shutil
import tarfile

import numpy as np
import pytest

pytest.register_assert_rewrite("containers")
import containers  # noqa: E402


@pytest.fixture(scope="session")
def need():
    def skip_without(missing):
        if missing:
            assert "CI" not in os.environ, f"CI needs {missing}"
            pytest.skip(f"this needs {missing}")

    return skip_without


@pytest.fixture(scope="session")
def has_docker(need):
    need(containers.what_is_missing())


@pytest.fixture(scope="session")
def image(has_docker):
    return containers.build("cpu")


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """The tarball's top folder."""
    folder = tmp_path_factory.mktemp("unpacked")
    (archive,) = containers.ROOT.glob("dist/*.tar.gz")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="tar")
    (top,) = folder.iterdir()
    return top


@pytest.fixture
def models(tmp_path):
    """A folder that any user can write, with the model `double` and an input for it."""
    folder = tmp_path / "models"
    folder.mkdir()
    folder.chmod(0o777)
    shutil.copy(containers.FIXTURES / "double.onnx", folder)
    np.save(folder / "x.npy", np.array([[1, 2, 3]], np.float32))
    return folder
