"""The step of a guide that needs a GPU."""

import onnx.parser
from library import DEVICE
from manual import samples_of

MODEL = """<ir_version: 8, opset_import: ["": 17]>
    minilm (float[N,4,384] x) => (float[N,4,384] last_hidden_state) {
        last_hidden_state = Add(x, x)
    }"""


def test_the_guide_keeps_an_output_on_the_gpu(client, capsys):
    code = dict(samples_of("docs/guides/call.md"))[
        "docs/guides/call.md#3-keep-tensors-on-the-gpu python"
    ].code
    model = client.load(onnx.parser.parse_model(MODEL).SerializeToString())
    names = {"client": client, "model": model, "inputs": {"x": [[[1.5] * 384] * 4]}}
    exec(code.replace("hip:0", DEVICE), names)
    assert capsys.readouterr().out == "3.0\n" and names["states"].device == DEVICE
