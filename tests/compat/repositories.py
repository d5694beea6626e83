"""Makes the sample repositories whole."""

import shutil

from servers import ROOT


def copy(name, folder, onnx=None):
    """`onnx` maps a place in the repository to one of the models of make_models.py."""
    repository = shutil.copytree(ROOT / "tests/fixtures" / name, folder / "repository")
    for place, model in (onnx or {}).items():
        (repository / place).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / f".cache/fixtures/{model}.onnx", repository / place)
    return repository
