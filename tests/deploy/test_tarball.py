"""What `make dist` packs beside the program."""

import re

from containers import run


def test_each_command_has_a_man_page_and_completes(unpacked):
    usage = run(unpacked / "bin/pillion", "--help").stdout
    commands = set(re.findall(r"^  ([a-z]+)  ", usage, re.M)) - {"help"}
    pages = unpacked / "share/man/man1"
    assert {page.stem for page in pages.iterdir()} == {
        "pillion",
        *(f"pillion-{it}" for it in commands),
    }
    assert r"\-\-idle\-exit" in (pages / "pillion-serve.1").read_text()

    script = f"""source {unpacked}/share/bash-completion/completions/pillion
        COMP_WORDS=(pillion ""); COMP_CWORD=1; _pillion pillion "" pillion
        echo "${{COMPREPLY[@]}}" """
    offered = {word for word in run("bash", "-c", script).stdout.split() if word[0] != "-"}
    assert offered == commands | {"help"}
    for script in "zsh/site-functions/_pillion", "fish/vendor_completions.d/pillion.fish":
        assert "idle-exit" in (unpacked / "share" / script).read_text()


def test_it_has_the_library_for_onnxruntimes_c_api(unpacked):
    library = unpacked / "lib/pillion/libpillion_onnxruntime.so"
    assert "OrtGetApiBase" in run("nm", "--dynamic", "--defined-only", library).stdout
