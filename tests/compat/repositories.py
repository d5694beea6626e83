"""Makes the sample repositories whole."""

import shutil
import subprocess

from servers import FIXTURES, ROOT

# The environment of Triton's client has no `onnx`.
CONVERT = """
import sys, onnx
for path in sys.argv[1:]:
    header = '<ir_version: 9, opset_import: ["" : 18]> graph '
    onnx.save(onnx.parser.parse_model(header + open(path).read()), path)
"""


def copy(name, folder, onnx=None):
    """`onnx` maps a place in the repository to one of the models of make_models.py."""
    repository = shutil.copytree(ROOT / "tests/fixtures" / name, folder / "repository")
    for place, model in (onnx or {}).items():
        (repository / place).parent.mkdir(exist_ok=True)
        shutil.copy(FIXTURES / f"{model}.onnx", repository / place)
    return repository


def make(folder, files):
    """`files` maps each place in the repository to its text, or to a file to copy.

    The text of a .onnx file is a graph in ONNX's own syntax.
    """
    for place, content in files.items():
        path = folder / "repository" / place
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content.read_bytes())
    graphs = [it for it, text in files.items() if it.endswith(".onnx") and isinstance(text, str)]
    if graphs:
        command = [ROOT / ".venv/bin/python", "-c", CONVERT, *graphs]
        subprocess.run(command, cwd=folder / "repository", check=True)
    return folder / "repository"
