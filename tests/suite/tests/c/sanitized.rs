//! The programs in tests/c, under the sanitizers and with no suppressions.

use pillion_memory::Runs;
use pillion_memory::device::{Share, Stream};
use pillion_suite::on_each_gpu;

use crate::*;

const ADDRESS: &str = "-g -pthread -fsanitize=address,undefined -fno-sanitize-recover=all";
const THREAD: &str = "-g -pthread -fsanitize=thread";

macro_rules! programs {
    ($($name:ident $source:literal,)*) => {$(
        #[test]
        #[ignore = "run by `make test-c`"]
        fn $name() {
            for sanitizer in [ADDRESS, THREAD] {
                let program = Program::compile(concat!("tests/c/", $source), sanitizer);
                succeeds(&mut program.against(&Daemon::start(&["--engine", "onnxruntime"])));
            }
        }
    )*};
}

programs! {
    calls "calls.c",
    dlpack "dlpack.c",
    event_loop "event_loop.c",
    misuse "misuse.c",
    prepared "prepared.c",
    providers "providers.c",
    reconnect "reconnect.c",
    regions "regions.c",
    sequences "sequences.c",
    streams "streams.c",
    threads "threads.c",
    wrapper "wrapper.cpp",
    wrapper_providers "wrapper_providers.cpp",
}

#[test]
#[ignore = "run by `make test-c`"]
fn planted_faults_are_found() {
    let daemon = Daemon::start(&[]);
    let cases = [
        (ADDRESS, [("use-after-free", "heap-use-after-free"), ("leak", "memory leaks")]),
        (THREAD, [("tensor-race", "data race"), ("input-race", "data race")]),
    ];
    for (sanitizer, faults) in cases {
        let program = Program::compile("tests/c/planted.c", sanitizer);
        succeeds(program.against(&daemon).arg("none"));
        for (fault, words) in faults {
            let report = program.against(&daemon).arg(fault).output().unwrap().stderr;
            let report = String::from_utf8_lossy(&report);
            assert!(report.contains(words), "{fault}: {report}");
        }
    }
}

#[test]
#[ignore = "run by `make test-c`"]
fn memory_on_a_gpu() {
    on_each_gpu(|rig| {
        let gpu = rig.gpus()[0];
        let (span, Share::Descriptor { file, size }) = gpu.allocate_by_descriptor(4096).unwrap()
        else {
            panic!("no descriptor")
        };
        let (row, mut stream) = (gpu.allocate_pinned(16).unwrap(), Stream::new(gpu).unwrap());
        row.write(0, [1_f32, 2.0, 3.0, 4.0].map(f32::to_le_bytes).as_flattened()).unwrap();
        stream.copy(&span, &row, Runs::one(512, 0, 16)).unwrap();
        stream.wait().unwrap();

        let (daemon, program) = (rig.daemon(&[]), Program::compile("tests/c/gpu.c", ADDRESS));
        let mut command = program.against(&daemon);
        command.args([format!("{}:0", rig.api), size.to_string()]).stdin(file);
        if rig.api == "hip" {
            command.arg(format!("libamdhip64.so.{}", gpu.description().runtime.0));
        }
        succeeds(&mut command);
    });
}

#[test]
#[ignore = "run by `make test-c`"]
fn a_provider_on_a_gpu() {
    on_each_gpu(|rig| {
        let library = match &*rig.api {
            "hip" => format!("libamdhip64.so.{}", rig.gpus()[0].description().runtime.0),
            _ => "libcuda.so.1".into(),
        };
        let program = Program::compile("tests/c/gpu_provider.c", ADDRESS);
        succeeds(program.against(&rig.daemon(&[])).args([format!("{}:0", rig.api), library]));
    });
}
