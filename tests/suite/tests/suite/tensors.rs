//! Every kind of tensor, in every kind of memory.

use std::os::fd::AsFd;

use pillion::{DType, Element, ErrorKind, Input, LoadOptions, bf16, f16};
use pillion_suite::{Daemon, NamedMemory, assert_fails, process};

use crate::floats;

#[test]
fn every_type_comes_back_unchanged() {
    fn check<T: Element + PartialEq + std::fmt::Debug>(daemon: &Daemon, values: [T; 2]) {
        let (client, model) = daemon.open("identity");
        for input in
            [Input::slice(&[1, 2], &values), client.tensor(&[1, 2], &values).unwrap().into()]
        {
            let output =
                model.request().input("input", input).infer().unwrap().get::<T>("output").unwrap();
            assert_eq!((output.shape(), &output[..]), (&[1, 2][..], &values[..]));
        }
    }
    let daemon = &Daemon::start(&["builtin:identity"]);
    macro_rules! extremes {
        ($($type:ty)*) => { $(check(daemon, [<$type>::MIN, <$type>::MAX]);)* };
    }
    extremes!(u8 u16 u32 u64 i8 i16 i32 i64 f16 bf16 f32 f64);
    check(daemon, [true, false]);
}

#[test]
fn scalars_and_empty_tensors_keep_their_shape() {
    let daemon = Daemon::start(&["builtin:identity"]);
    let (client, model) = daemon.open("identity");
    for shape in [&[][..], &[0], &[0, 3], &[100, 0], &[2, 0, 5], &[1 << 30, 0]] {
        let values = vec![7_i16; shape.iter().product()];
        for input in [Input::slice(shape, &values), client.tensor(shape, &values).unwrap().into()] {
            let output = model
                .request()
                .input("input", input)
                .infer()
                .unwrap()
                .get::<i16>("output")
                .unwrap();
            assert_eq!((output.shape(), &output[..]), (shape, &values[..]));
        }
    }
}

#[test]
fn byte_strings_pass_through_a_real_engine() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("strings", LoadOptions::new());
    let long = vec![b'x'; 100_000];
    for strings in [&[&b""[..], b"a\0b", b"\xff\xfe"][..], &[&long], &[]] {
        let response = model
            .request()
            .input("text", Input::strings(&[strings.len()], strings))
            .infer()
            .unwrap();
        assert_eq!(
            response.get_any("twice").unwrap().strings().unwrap(),
            [strings, strings].concat()
        );
    }
}

#[test]
fn only_the_chosen_outputs_come_back() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("pair", LoadOptions::new());
    let a = client.tensor(&[1, 3], &[1_f32, 2., 3.]).unwrap().freeze();
    let request = || model.request().input("b", &a).input("a", &a);
    let names = |response: &pillion::Response| {
        response.outputs().map(|(name, _)| name.to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(names(&request().infer().unwrap()), ["sum", "mixed"]);
    let response = request().output("mixed").infer().unwrap();
    assert_eq!(
        (names(&response), floats(&response, "mixed")),
        (vec!["mixed".into()], vec![19., -5.])
    );
    assert_fails(response.get::<f32>("sum"), ErrorKind::InvalidRequest, &["mixed"]);
    assert_fails(response.get::<f64>("mixed"), ErrorKind::InvalidRequest, &["float64", "float32"]);
}

#[test]
fn outputs_that_nothing_computes_still_land_where_asked() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("plumbing", LoadOptions::new());
    let place = |shape: &[usize]| client.tensor(shape, &[-1_f32; 6]).unwrap();
    let request = model
        .request()
        .input("x", Input::slice(&[2, 3], &[1_f32, 2., 3., 4., 5., 6.]))
        .input("k", Input::slice(&[], &[3_f32]));
    let response = request
        .output_into("x", place(&[2, 3]))
        .output_into("w", place(&[3, 2]))
        .output("square")
        .infer()
        .unwrap();
    assert_eq!(floats(&response, "x"), [1., 2., 3., 4., 5., 6.]);
    assert_eq!(floats(&response, "w"), [1., 0., 0., 1., 2., -1.]);
    assert_eq!(floats(&response, "square"), [9.]);
}

#[test]
fn an_output_whose_size_depends_on_the_values_comes_with_the_reply() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("nonzero", LoadOptions::new());
    // The last outgrows the first region that the daemon grants.
    for (len, ones) in [(9, 3), (9, 3), (9, 5), (9, 0), (9, 3), (5_000_000, 5_000_000)] {
        let mut x = client.empty::<f32>(&[len]).unwrap();
        x.fill(0.0);
        x[..ones].fill(1.0);
        let found = model.request().input("x", x).infer().unwrap().get::<i64>("where").unwrap();
        assert_eq!(found.shape(), [1, ones]);
        assert!(found.iter().copied().eq(0..ones as i64));
    }
}

#[test]
fn a_named_region_holds_inputs_and_outputs_at_any_offset() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let memory = NamedMemory::new(10_000);
    memory.write(5004, [1_f32, 2.].map(f32::to_le_bytes));
    let region = client.register_named(&memory.name(), 5000, 100).unwrap();
    let view = |offset| region.view(offset, DType::Float32, &[1, 2]).unwrap();
    let (x, y) = (view(4), view(12));
    let response = model.request().input("x", &x).output_into("y", &y).infer().unwrap();
    assert_eq!(memory.floats(5000, 6), [0., 1., 2., 2., 4., 0.]);
    assert_eq!(response.stats().bytes_copied, 0);
    assert!(!x.is_busy() && !y.is_busy());
}

#[test]
fn a_sealed_memfd_of_the_program_registers() {
    let daemon = Daemon::start(&["builtin:identity"]);
    let (client, model) = daemon.open("identity");
    let (file, memory) = pillion_memory::Region::create(4096).unwrap();
    memory.write(100, b"abc").unwrap();
    let view =
        client.register_memfd(file.as_fd(), 100, 3).unwrap().view(0, DType::UInt8, &[3]).unwrap();
    drop(file);
    assert_eq!(
        &model.request().input("input", &view).infer().unwrap().get::<u8>("output").unwrap()[..],
        b"abc"
    );
}

#[test]
fn a_result_feeds_the_next_call_in_place_and_outlives_everything() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let mut kept = vec![client.tensor(&[1, 1], &[1_f32]).unwrap().freeze()];
    for step in 0..4 {
        let response = model.request().input("x", &kept[step]).infer().unwrap();
        assert_eq!(response.stats().bytes_copied, 0);
        kept.push(response.get("y").unwrap());
    }
    let foreign = daemon.open("double").1.request().input("x", &kept[4]).infer().unwrap();
    assert_eq!((floats(&foreign, "y"), foreign.stats().bytes_copied), (vec![32.], 4));
    drop((model, client, daemon));
    assert_eq!(kept.iter().map(|tensor| tensor[0]).collect::<Vec<_>>(), [1., 2., 4., 8., 16.]);
}

#[test]
fn ordinary_memory_costs_one_copy() {
    let daemon = Daemon::start(&[]);
    let (_client, model) = daemon.load("double", LoadOptions::new());
    let copied = |len: usize| submit(&model, len).stats().bytes_copied;
    fn submit(model: &pillion::Model, len: usize) -> pillion::Response {
        crate::submit_row(model, &vec![1.0; len]).wait().unwrap()
    }
    assert_eq!(copied(100_000), 400_000);
    // Small ones ride inside the request, and their answers inside the reply.
    assert_eq!(copied(4), 16 + 16);
}

#[test]
fn steady_inference_makes_no_new_mapping() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let call = |len| {
        let output =
            model.request().input("x", client.empty::<f32>(&[1, len]).unwrap()).infer().unwrap();
        assert_eq!(output.get::<f32>("y").unwrap().len(), len);
    };
    call(1 << 20);
    crate::become_a_regular(&model, 1);
    let mappings = process::shared_mappings(daemon.pid());
    assert_eq!(mappings.len(), 3, "for inputs, outputs and rings");
    (0..200).for_each(|step| call((1 << 20) - 5000 * step));
    assert_eq!(process::shared_mappings(daemon.pid()), mappings);
}

#[test]
fn arrays_of_any_layout_go_in_and_views_come_out() {
    let daemon = Daemon::start(&[]);
    let (client, model) = daemon.load("double", LoadOptions::new());
    let array = ndarray::array![[1_f32, 2., 3.], [4., 5., 6.]];
    let mut shared = client.empty::<f32>(&[3, 2]).unwrap();
    shared.view_mut().assign(&array.t());
    let transposed = array.t();
    for input in [Input::from(&transposed), shared.into()] {
        let output = model.request().input("x", input).infer().unwrap().get::<f32>("y").unwrap();
        assert_eq!(output.view(), (&transposed * 2.0).into_dyn());
    }
}
