"""Makes the sample repositories whole."""

import shutil

from servers import FIXTURES, ROOT


def copy(name, folder, onnx=None):
    """`onnx` maps a place in the repository to one of the models of make_models.py."""
    repository = shutil.copytree(ROOT / "tests/fixtures" / name, folder / "repository")
    for place, model in (onnx or {}).items():
        (repository / place).parent.mkdir(exist_ok=True)
        shutil.copy(FIXTURES / f"{model}.onnx", repository / place)
    return repository


def make(folder, files):
    """`files` maps each place in the repository to its text, or to a file to copy."""
    for place, content in files.items():
        path = folder / "repository" / place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content.read_bytes())
    return folder / "repository"
