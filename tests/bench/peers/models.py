"""What Triton serves in each case."""

import os
from dataclasses import dataclass
from pathlib import Path

# Files in /dev/shm start with this, which keeps two runs apart. perf_analyzer names its own after
# the tensors.
PREFIX = f"noop{os.getpid()}x"
INPUT, OUTPUT = f"{PREFIX}in", f"{PREFIX}out"


@dataclass
class Models:
    """Their config.pbtxt, the one to call, and the one to call if a reply must hold a tensor."""

    configs: dict[str, str]
    fastest: str
    with_output: str
    gives_input_back: bool = False

    def write(self, folder: Path) -> None:
        for name, config in self.configs.items():
            (folder / name / "1").mkdir(parents=True)
            (folder / name / "config.pbtxt").write_text(config)
            if 'backend: "python"' in config:
                code = Path(__file__).with_name("identity_model.py").read_text()
                (folder / name / "1/model.py").write_text(code)


# With nothing to compute, a second instance or the dynamic batcher only adds work.
ONE_INSTANCE = "instance_group { kind: KIND_CPU count: 1 }\n"
TAKES = f'input {{ name: "{INPUT}" data_type: TYPE_FP32 dims: [1, 4] }}\n'
GIVES = f'output {{ name: "{OUTPUT}" data_type: TYPE_FP32 dims: [1, 4] }}\n'


def noop() -> Models:
    config = f'backend: "noop"\n{ONE_INSTANCE}{TAKES}'
    one_byte = f'output {{ name: "{OUTPUT}" data_type: TYPE_UINT8 dims: [1] }}'
    return Models({"noop": config, "byte": config + one_byte}, "noop", "byte")


def ensemble() -> Models:
    """Three Python models in a row. Triton gives each a process of its own."""
    names, tensors = ["step0", "step1", "step2"], [INPUT, "first", "second", OUTPUT]
    steps = "".join(
        f"""step {{
            model_name: "{name}" model_version: 1
            input_map {{ key: "{INPUT}" value: "{tensors[at]}" }}
            output_map {{ key: "{OUTPUT}" value: "{tensors[at + 1]}" }}
        }}"""
        for at, name in enumerate(names)
    )
    configs = dict.fromkeys(names, f'backend: "python"\n{ONE_INSTANCE}{TAKES}{GIVES}')
    configs["chain"] = f'platform: "ensemble"\n{TAKES}{GIVES}ensemble_scheduling {{ {steps} }}'
    return Models(configs, "chain", "chain", gives_input_back=True)


CASES = {"noop": noop, "ensemble": ensemble}
