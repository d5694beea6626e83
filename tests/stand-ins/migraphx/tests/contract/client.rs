//! A careless caller of MIGraphX and HIP: it frees nothing, and passes every argument as a word.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::LazyLock;
use std::{mem, slice};

use libloading::Library;
use stand_in_machine::Machine;

type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> u32;

static LIBRARIES: LazyLock<[Library; 2]> = LazyLock::new(|| {
    let hip = Machine::current().spec().hip_soname();
    // SAFETY: these are the stand-ins.
    [hip.as_str(), "libmigraphx_c.so.3"].map(|name| unsafe { Library::new(name) }.unwrap())
});

pub fn status(name: &str, arguments: &[usize]) -> u32 {
    let (library, name) = match name.starts_with("hip") {
        true => (&LIBRARIES[0], name.to_owned()),
        false => (&LIBRARIES[1], format!("migraphx_{name}")),
    };
    let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: these functions take only integers and pointers, all of which go in registers.
    unsafe { library.get::<Function>(name.as_str()).unwrap()(a, b, c, d, e, f) }
}

pub fn call(name: &str, arguments: &[usize]) {
    assert_eq!(status(name, arguments), 0, "{name}");
}

/// For a function whose first argument is its result.
pub fn try_make(name: &str, arguments: &[usize]) -> Option<usize> {
    let mut result = 0;
    let code = status(name, &[&[&raw mut result as usize], arguments].concat());
    (code == 0).then_some(result)
}

pub fn make(name: &str, arguments: &[usize]) -> usize {
    try_make(name, arguments).expect(name)
}

pub fn text(text: &str) -> usize {
    CString::new(text).unwrap().into_raw() as usize
}

pub fn host<T: Copy>(address: usize, count: usize) -> Vec<T> {
    // SAFETY: the tests read only what the library says is there.
    unsafe { slice::from_raw_parts(address as *const T, count) }.to_vec()
}

pub fn upload<T>(values: &[T]) -> usize {
    let address = make("hipMalloc", &[mem::size_of_val(values) + 256]);
    call("hipMemcpy", &[address, values.as_ptr() as usize, mem::size_of_val(values), 1]);
    address
}

pub fn stream() -> usize {
    make("hipStreamCreateWithFlags", &[1])
}

pub fn try_parse(model: &[u8], rows: usize) -> Option<usize> {
    let options = make("onnx_options_create", &[]);
    call("onnx_options_set_default_dim_value", &[options, rows]);
    try_make("parse_onnx_buffer", &[model.as_ptr() as usize, model.len(), options])
}

/// Lengths, then strides.
pub fn axes(shape: usize) -> [Vec<usize>; 2] {
    ["shape_lengths", "shape_strides"].map(|name| {
        let mut rank = 0;
        let values = make(name, &[&raw mut rank as usize, shape]);
        host(values, rank)
    })
}

#[derive(Clone, Copy)]
pub struct Program(pub usize);

#[derive(Clone, Copy)]
pub struct Output {
    pub address: usize,
    pub shape: usize,
}

impl Program {
    pub fn gpu(model: &[u8], rows: usize) -> Program {
        Program(try_parse(model, rows).unwrap()).compile("gpu", false)
    }

    pub fn compile(self, target: &str, offload_copy: bool) -> Program {
        let options = make("compile_options_create", &[]);
        call("compile_options_set_offload_copy", &[options, offload_copy.into()]);
        call("program_compile", &[self.0, make("target_create", &[text(target)]), options]);
        self
    }

    pub fn shapes(self) -> BTreeMap<String, usize> {
        let shapes = make("program_get_parameter_shapes", &[self.0]);
        let mut names = vec![0usize; make("program_parameter_shapes_size", &[shapes])];
        call("program_parameter_shapes_names", &[names.as_mut_ptr() as usize, shapes]);
        let entry = |name: usize| {
            // SAFETY: the names live as long as `shapes`.
            let key = unsafe { CStr::from_ptr(name as *const c_char) }.to_str().unwrap().to_owned();
            (key, make("program_parameter_shapes_get", &[shapes, name]))
        };
        names.into_iter().map(entry).collect()
    }

    /// The parameters that are not `given` get device memory full of zeros.
    pub fn bind(self, given: &[(&str, usize)]) -> usize {
        let parameters = make("program_parameters_create", &[]);
        for (name, shape) in self.shapes() {
            let zeros = || upload(&vec![0u8; make("shape_bytes", &[shape])]);
            let address = given.iter().find(|it| it.0 == name).map_or_else(zeros, |it| it.1);
            let argument = make("argument_create", &[shape, address]);
            call("program_parameters_add", &[parameters, text(&name), argument]);
        }
        parameters
    }

    pub fn start(self, parameters: usize, stream: usize) -> Option<Vec<Output>> {
        let arguments = [self.0, parameters, stream, text("ihipStream_t")];
        let results = try_make("program_run_async", &arguments)?;
        let output = |index| {
            let argument = make("arguments_get", &[results, index]);
            let [address, shape] =
                ["argument_buffer", "argument_shape"].map(|name| make(name, &[argument]));
            Output { address, shape }
        };
        Some((0..make("arguments_size", &[results])).map(output).collect())
    }

    pub fn run(self, given: &[(&str, usize)]) -> Vec<Output> {
        let stream = stream();
        let outputs = self.start(self.bind(given), stream).unwrap();
        call("hipStreamSynchronize", &[stream]);
        outputs
    }
}

impl Output {
    /// From the device, in row-major order.
    pub fn values<T: Copy + Default>(self) -> Vec<T> {
        let bytes = make("shape_bytes", &[self.shape]);
        let mut stored = vec![T::default(); bytes / mem::size_of::<T>()];
        call("hipMemcpy", &[stored.as_mut_ptr() as usize, self.address, bytes, 2]);
        let [lengths, strides] = axes(self.shape);
        let mut offsets = vec![0];
        for (length, stride) in lengths.into_iter().zip(strides) {
            let along = |start| (0..length).map(move |step| start + step * stride);
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        offsets.into_iter().map(|offset| stored[offset]).collect()
    }
}
