#![no_main]
use pillion_daemon::fuzzing::ARRAYS;

libfuzzer_sys::fuzz_target!(init: ARRAYS.sow(), |input: &[u8]| ARRAYS.check(input));
