"""Has the real MIGraphX save an ONNX model as .mxr: save_mxr.py ONNX MXR ROWS [TARGET]"""

import ctypes
import sys

library = ctypes.CDLL("libmigraphx_c.so.3")


def call(name, *arguments):
    assert getattr(library, f"migraphx_{name}")(*arguments) == 0


def make(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, ctypes.byref(handle), *arguments)
    return handle


source, destination, rows, *targets = (argument.encode() for argument in sys.argv[1:])
options = make("onnx_options_create")
call("onnx_options_set_default_dim_value", options, ctypes.c_size_t(int(rows)))
program = make("parse_onnx", source, options)
for target in targets:
    call("program_compile", program, make("target_create", target), make("compile_options_create"))
call("save", program, destination, make("file_options_create"))
