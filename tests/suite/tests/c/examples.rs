//! The examples, built as their comments say.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use pillion_suite::on_each_gpu;
use rustix::process::{Pid, Signal, kill_process};

use crate::*;

const RESNET: &str = "../resnet/resnet18.onnx";
const CAT: &str = "../resnet/cat.ppm";

#[test]
#[ignore = "run by `make test-c`"]
fn classify_sees_a_cat_with_either_library() {
    let source = "examples/c/classify.c";
    let statically = format!("-Wl,-Bstatic {} -Wl,-Bdynamic -lm", pkg_config("--cflags --libs"));
    let daemon = Daemon::start(&["--engine", "onnxruntime"]);
    for program in [Program::compile(source, "-lm"), Program::compile_with(source, &statically)] {
        let top = succeeds(program.against(&daemon).args([RESNET, CAT]));
        assert_eq!(top.lines().count(), 5, "{top}");
        assert!(top.lines().take(3).all(|line| line.ends_with(" cat")), "{top}");

        let refused = program.against(&daemon).args([RESNET, RESNET]).output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains("expected a binary PPM"));
    }
}

/// Each frame's label, in order, after checking where the frames lay.
fn film(program: &Program, daemon: &Daemon, memory: &str) -> Vec<String> {
    let printed = succeeds(program.against(daemon).args([RESNET, "3"]));
    let label = |line: &str| line.split_once(&format!(" (from {memory},")).expect(line).0.into();
    let mut labels: Vec<String> = printed.lines().map(label).collect();
    labels.sort();
    assert_eq!(labels.len(), 3 * 6, "{printed}");
    assert_eq!(daemon.status()["models"].as_array().unwrap().len(), 1);
    labels
}

#[test]
#[ignore = "run by `make test-c`"]
fn cameras_share_a_model_and_see_the_same_from_the_host_and_a_gpu() {
    on_each_gpu(|rig| {
        let program = Program::cmake(&repository().join("examples/cpp"), "cameras");
        let on_host = film(&program, &Daemon::start(&["--engine", "onnxruntime"]), "the host");
        assert_eq!(film(&program, &rig.daemon(&[]), &format!("{}:0", rig.api)), on_host);
    });
}

/// What the example's reader prints for the first `samples`, in batches of 8.
fn batches_of(samples: usize) -> String {
    let sample = |number: usize| format!(" {}/{}", number % 10, number % 256);
    let samples: Vec<_> = (0..samples).map(sample).collect();
    samples.chunks(8).map(|batch| format!("label/brightness:{}\n", batch.concat())).collect()
}

#[test]
#[ignore = "run by `make test-c`"]
fn the_source_yields_every_sample_in_order_and_stops_for_a_reader_that_leaves() {
    let program = Program::cmake(&repository().join("examples/cpp"), "source");
    let daemon = Daemon::start(&[]);
    let mut source = program.against(&daemon).arg("serve").stdout(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(source.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(log.next().unwrap(), "offered");
    let read = |arguments: &[&str]| succeeds(program.against(&daemon).arg("read").args(arguments));

    for samples in [301, 0] {
        assert_eq!(read(&[&samples.to_string()]), batches_of(samples));
        assert_eq!(log.next().unwrap(), format!("its thread ended after {samples} of {samples}"));
    }

    assert_eq!(read(&["10000", "3"]), batches_of(3 * 8));
    let last = log.next().unwrap();
    let fetched: usize = last.split(' ').nth(4).unwrap().parse().unwrap();
    // Three were read, two sent ahead, four queued, and one in the thread's hands.
    assert!((3 * 8..=10 * 8).contains(&fetched) && last.ends_with(" of 10000"), "{last}");

    kill_process(Pid::from_child(&source), Signal::TERM).unwrap();
    assert!(source.wait().unwrap().success());
}
