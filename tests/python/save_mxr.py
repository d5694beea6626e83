"""Has MIGraphX save an ONNX model as .mxr: save_mxr.py ONNX MXR ROWS [TARGET [offload_copy]]"""

import ctypes
import sys

library = ctypes.CDLL("libmigraphx_c.so.3")


def call(name, *arguments):
    assert getattr(library, f"migraphx_{name}")(*arguments) == 0


def make(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, ctypes.byref(handle), *arguments)
    return handle


source, destination, rows, *how = (argument.encode() for argument in sys.argv[1:])
options = make("onnx_options_create")
call("onnx_options_set_default_dim_value", options, ctypes.c_size_t(int(rows)))
program = make("parse_onnx", source, options)
if how:
    flags = make("compile_options_create")
    call("compile_options_set_offload_copy", flags, ctypes.c_bool(b"offload_copy" in how))
    call("program_compile", program, make("target_create", how[0]), flags)
call("save", program, destination, make("file_options_create"))
