#![no_main]
use pillion_daemon::fuzzing::ONNX;

libfuzzer_sys::fuzz_target!(init: ONNX.sow(), |input: &[u8]| ONNX.check(input));
