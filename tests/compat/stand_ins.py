"""A machine with simulated GPUs."""

import json

from servers import BUILT, ROOT


def stand_in_machine(folder):
    """Two simulated AMD GPUs, laid out as tests/stand-ins/machine does. Gives its variables."""
    for name in ("lib", "rules"):
        (folder / name).mkdir(parents=True)
    (folder / "events").touch()
    gpus = [{"pci": f"0000:0{bus}:00.0", "arch": "gfx1100", "memory": 4 << 30} for bus in "3b"]
    spec = {"rocm": "7.1.1", "gpus": gpus, "has_virtual_memory": True}
    (folder / "spec").write_text(json.dumps(spec))
    for name, stand_in in (("libamdhip64.so.7", "hip"), ("libmigraphx_c.so.3", "migraphx")):
        (folder / "lib" / name).symlink_to(BUILT / f"libstand_in_{stand_in}.so")
    (runtime,) = ROOT.glob(".venv/lib/*/site-packages/onnxruntime/capi/libonnxruntime.so.*")
    return {
        "STAND_IN_MACHINE": str(folder),
        "STAND_IN_ONNXRUNTIME": str(runtime),
        "ROCM_PATH": str(folder),
        "LD_LIBRARY_PATH": str(folder / "lib"),
    }
