//! Thin bindings to the C API of AMD MIGraphX. The library is opened at run time, so building
//! needs no ROCm. It may touch nothing else, and checks no status.

use std::ffi::{OsStr, c_char, c_uint, c_void};

use libloading::Library;

/// The same in every ROCm release from 6.2 to 10.1.
pub const SONAME: &str = "libmigraphx_c.so.3";

/// `migraphx_status`. The text of an error goes to stderr only.
pub type Status = c_uint;
pub const SUCCESS: Status = 0;

/// `migraphx_shape_datatype_t`. ROCm 7.1 renumbered it, so it has no constants here.
pub type DataType = c_uint;

macro_rules! opaque {
    ($($name:ident)*) => {$(
        #[repr(C)]
        pub struct $name {
            _private: [u8; 0],
        }
    )*};
}

opaque! {
    Argument Arguments CompileOptions FileOptions OnnxOptions Program
    ProgramParameterShapes ProgramParameters Shape Shapes Target
}

macro_rules! api {
    ($($name:ident($($argument:ty),*);)* @optional $($newer:ident($($its:ty),*);)*) => {
        /// Each field is the C function of that name with `migraphx_` in front.
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            $(pub $newer: Option<unsafe extern "C" fn($($its),*) -> Status>,)*
        }

        impl Api {
            /// Opens the library for the rest of the process's life.
            ///
            /// # Safety
            /// `path` must name MIGraphX's C library, whose initialisers run.
            pub unsafe fn load(path: &OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise.
                let library = unsafe { Library::new(path) }?;
                let api = Self {
                    // SAFETY: each signature is that of migraphx.h, and the library is never closed.
                    $($name: *unsafe { library.get(concat!("migraphx_", stringify!($name))) }?,)*
                    // SAFETY: as above.
                    $($newer: unsafe { library.get(concat!("migraphx_", stringify!($newer))) }.ok().map(|found| *found),)*
                };
                std::mem::forget(library);
                Ok(api)
            }
        }
    };
}

api! {
    argument_buffer(*mut *mut c_char, *const Argument);
    argument_create(*mut *mut Argument, *const Shape, *mut c_void);
    argument_destroy(*mut Argument);
    argument_shape(*mut *const Shape, *const Argument);
    arguments_destroy(*mut Arguments);
    arguments_get(*mut *const Argument, *mut Arguments, usize);
    compile_options_create(*mut *mut CompileOptions);
    compile_options_destroy(*mut CompileOptions);
    compile_options_set_exhaustive_tune_flag(*mut CompileOptions, bool);
    compile_options_set_offload_copy(*mut CompileOptions, bool);
    file_options_create(*mut *mut FileOptions);
    file_options_destroy(*mut FileOptions);
    load(*mut *mut Program, *const c_char, *mut FileOptions);
    onnx_options_create(*mut *mut OnnxOptions);
    onnx_options_destroy(*mut OnnxOptions);
    onnx_options_set_external_data_path(*mut OnnxOptions, *const c_char);
    onnx_options_set_input_parameter_shape(*mut OnnxOptions, *const c_char, *mut usize, usize);
    parse_onnx_buffer(*mut *mut Program, *const c_void, usize, *mut OnnxOptions);
    program_compile(*mut Program, *mut Target, *mut CompileOptions);
    program_create(*mut *mut Program);
    program_destroy(*mut Program);
    program_get_output_shapes(*mut *mut Shapes, *mut Program);
    program_get_parameter_shapes(*mut *mut ProgramParameterShapes, *mut Program);
    program_parameter_shapes_destroy(*mut ProgramParameterShapes);
    program_parameter_shapes_get(*mut *const Shape, *mut ProgramParameterShapes, *const c_char);
    program_parameter_shapes_names(*mut *const c_char, *mut ProgramParameterShapes);
    program_parameter_shapes_size(*mut usize, *mut ProgramParameterShapes);
    program_parameters_add(*mut ProgramParameters, *const c_char, *const Argument);
    program_parameters_create(*mut *mut ProgramParameters);
    program_parameters_destroy(*mut ProgramParameters);
    program_run(*mut *mut Arguments, *mut Program, *mut ProgramParameters);
    program_run_async(*mut *mut Arguments, *mut Program, *mut ProgramParameters, *mut c_void, *const c_char);
    quantize_fp16(*mut Program);
    save(*mut Program, *const c_char, *mut FileOptions);
    shape_bytes(*mut usize, *const Shape);
    shape_create_scalar(*mut *mut Shape, DataType);
    shape_destroy(*mut Shape);
    shape_dynamic(*mut bool, *const Shape);
    shape_lengths(*mut *const usize, *mut usize, *const Shape);
    shape_strides(*mut *const usize, *mut usize, *const Shape);
    shape_type(*mut DataType, *const Shape);
    shapes_destroy(*mut Shapes);
    shapes_get(*mut *const Shape, *mut Shapes, usize);
    shapes_size(*mut usize, *mut Shapes);
    target_create(*mut *mut Target, *const c_char);
    target_destroy(*mut Target);

    @optional
    // From ROCm 7.0.
    quantize_bf16(*mut Program);
}
