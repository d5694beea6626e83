//! When the work happens, on which stream and device, and what may be bound.

use std::thread;

use stand_in_machine::{Action, Rule};

use crate::client::{
    Output, Program, call, host, make, status, stream, text, try_make, try_parse, upload,
};
use crate::models::fixture;
use crate::process::{passes, prints, violates};

const A: [f32; 3] = [1., 2., 3.];

fn pair() -> Program {
    Program::gpu(&fixture("pair"), 1)
}

#[test]
fn a_run_returns_before_its_work_is_done() {
    for release in ["6.2.0", "7.2.0", "7.2.3"] {
        passes(release, |machine| {
            let (program, stream, a) = (pair(), stream(), upload(&A));
            let outputs = program.start(program.bind(&[("a", a), ("b", a)]), stream).unwrap();
            assert!(machine.events_at("kernel").is_empty());
            call("hipStreamSynchronize", &[stream]);
            assert_eq!(outputs[0].values::<f32>(), [2., 4., 6.]);
            assert_eq!(outputs[1].values::<f32>(), [19., -5.]);
            let run = &machine.events_at("run")[0];
            assert_eq!(run.detail, "a=[1, 3] b=[1, 3]");
            assert_eq!(run.pointers, [a, a, outputs[0].address, outputs[1].address]);
        });
    }
}

#[test]
fn runs_on_two_streams_race_from_7_2_3() {
    let overlap = |_: &_| {
        let program = pair();
        for parameters in [program.bind(&[]), program.bind(&[])] {
            program.start(parameters, stream()).unwrap();
        }
    };
    passes("7.2.0", overlap);
    violates("7.2.3", "races", overlap);
}

/// `None` if the capture fails.
fn capture(program: Program, parameters: usize, stream: usize) -> Option<(usize, Vec<Output>)> {
    let mut graph = 0;
    call("hipStreamBeginCapture", &[stream, 1]);
    let outputs = program.start(parameters, stream);
    let ended = status("hipStreamEndCapture", &[stream, &raw mut graph as usize]);
    (ended == 0).then(|| (make("hipGraphInstantiateWithFlags", &[graph]), outputs.unwrap()))
}

#[test]
fn a_captured_run_is_replayed_on_new_values() {
    for release in ["6.2.0", "7.2.3"] {
        passes(release, |machine| {
            let (program, a) = (pair(), upload(&A));
            let parameters = program.bind(&[("a", a), ("b", upload(&A))]);
            let (graph, outputs) = capture(program, parameters, stream()).unwrap();
            for value in [10f32, 20.] {
                call("hipMemcpy", &[a, &raw const value as usize, 4, 1]);
                call("hipGraphLaunch", &[graph, 0]);
                assert_eq!(outputs[0].values::<f32>(), [value + 1., 4., 6.]);
            }
            assert_eq!((machine.events_at("run").len(), machine.events_at("bind").len()), (1, 4));
        });
    }
}

#[test]
fn a_replay_races_with_a_plain_run_for_the_scratch_memory() {
    for release in ["6.2.0", "7.2.3"] {
        violates(release, "races", |_| {
            let program = pair();
            let [captured, plain] = [program.bind(&[]), program.bind(&[])];
            call("hipGraphLaunch", &[capture(program, captured, stream()).unwrap().0, stream()]);
            program.start(plain, stream());
        });
    }
}

#[test]
fn control_flow_spoils_a_capture() {
    for release in ["6.2.0", "7.2.3"] {
        passes(release, |_| {
            let program = Program::gpu(&fixture("branch"), 1);
            assert_eq!(program.run(&[("x", upload(&A))])[0].values::<f32>(), [2.]);
            assert!(capture(program, program.bind(&[]), stream()).is_none());
        });
    }
}

#[test]
fn a_failed_run_leaves_work_behind() {
    for release in ["7.2.0", "7.2.3"] {
        passes(release, |machine| {
            let (program, other) = (pair(), stream());
            let parameters = program.bind(&[]);
            let _rule = machine.inject(Rule::new("run", Action::Fail).times(1));
            let first = stream();
            assert!(program.start(parameters, first).is_none());
            if release == "7.2.0" {
                call("hipStreamSynchronize", &[first]);
                assert!(machine.events_at("kernel").is_empty());
            }
            call("context_finish", &[make("program_experimental_get_context", &[program.0])]);
            assert_eq!(machine.events_at("kernel").len(), 1);

            program.start(parameters, other).unwrap();
            call("hipStreamSynchronize", &[other]);
            let is_on_the_old_stream = machine.events_at("kernel").len() == 1;
            assert_eq!(is_on_the_old_stream, release == "7.2.3");
        });
    }
}

#[test]
fn a_program_takes_one_caller_at_a_time() {
    violates("7.1.1", "two callers", |machine| {
        let program = pair();
        let parameters = program.bind(&[]);
        let _rule = machine.inject(Rule::new("run", Action::Hold).times(1));
        thread::spawn(move || program.start(parameters, 0));
        while machine.events_at("run").is_empty() {
            thread::yield_now();
        }
        program.start(parameters, 0);
    });
}

#[test]
fn only_the_private_stream_switches_the_device() {
    let from_another_device = |_: &_| {
        call("hipSetDevice", &[1]);
        let (program, stream) = (pair(), stream());
        let parameters = program.bind(&[]);
        call("hipSetDevice", &[0]);
        program.start(parameters, stream).unwrap();
        assert_eq!(make("hipGetDevice", &[]), 1);
    };
    passes("7.2.0", from_another_device);
    violates("7.2.3", "another GPU", from_another_device);
}

#[test]
fn arguments_are_checked() {
    let run = |given: &[_]| drop(pair().run(given));
    violates("7.1.1", "a is not aligned", |_| run(&[("a", upload(&A) + 16)]));
    violates("7.1.1", "overlaps a", |_| {
        let a = upload(&A);
        run(&[("a", a), ("main:#output_0", a)]);
    });
    violates("7.1.1", "not pinned", |_| {
        run(&[("a", (vec![0u8; 512].leak().as_ptr() as usize).next_multiple_of(256))]);
    });
    prints("7.1.1", "{float_type, {1}, {0}} for parameter: a should be", |_| {
        let program = pair();
        let parameters = program.bind(&[]);
        let scalar = make("argument_create", &[make("shape_create_scalar", &[4]), upload(&A)]);
        call("program_parameters_add", &[parameters, text("a"), scalar]);
        assert!(program.start(parameters, stream()).is_none());
    });
    prints("7.1.1", "type mismatch", |_| {
        let program = pair();
        let arguments = [program.0, program.bind(&[]), stream(), text("hipStream_t")];
        assert!(try_make("program_run_async", &arguments).is_none());
    });
    violates("7.1.1", "not that of a live", |_| {
        let shapes = make("program_get_output_shapes", &[pair().0]);
        let shape = make("shapes_get", &[shapes, 0]);
        call("shapes_destroy", &[shapes]);
        make("shape_bytes", &[shape]);
    });
}

#[test]
fn offload_copy_and_ref_take_host_memory_and_block() {
    for target in ["gpu", "ref"] {
        passes("7.1.1", |machine| {
            let program = Program(try_parse(&fixture("pair"), 1).unwrap()).compile(target, true);
            let a = A.to_vec().leak().as_ptr() as usize;
            let outputs = program.start(program.bind(&[("a", a), ("b", a)]), 0).unwrap();
            assert_eq!(host::<f32>(outputs[1].address, 2), [19., -5.]);
            assert_eq!(machine.events_at("pin").len(), usize::from(target == "gpu"));
        });
    }
}

#[test]
fn an_index_out_of_range_gives_garbage() {
    passes("7.1.1", |machine| {
        let program = Program::gpu(&fixture("shifted_lookup"), 1);
        assert!(program.run(&[("ids", upload(&[99i64]))])[0].values::<f32>()[0].is_nan());
        assert_eq!(machine.events_at("garbage").len(), 1);
    });
}

#[test]
fn a_full_device_is_an_error_only_before_7_0() {
    for (release, expected) in [("6.4.1", 4), ("7.0.2", 0)] {
        passes(release, |machine| {
            let program = Program(try_parse(&fixture("pair"), 1).unwrap());
            make("hipMalloc", &[machine.spec().gpus[0].memory]);
            let gpu = make("target_create", &[text("gpu")]);
            let arguments = [program.0, gpu, make("compile_options_create", &[])];
            assert_eq!(status("program_compile", &arguments), expected);
            assert_eq!(machine.events_at("host_fallback").is_empty(), expected != 0);
        });
    }
}

#[test]
fn asking_for_the_context_keeps_the_weights_for_ever() {
    passes("7.1.1", |machine| {
        let [kept, freed] = [pair(), pair()];
        make("program_experimental_get_context", &[kept.0]);
        call("program_destroy", &[kept.0]);
        assert!(machine.events_at("free").is_empty());
        call("program_destroy", &[freed.0]);
        assert_eq!(machine.events_at("free").len(), 2);
    });
}
