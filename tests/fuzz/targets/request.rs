#![no_main]
use pillion_daemon::fuzzing::REQUEST;

libfuzzer_sys::fuzz_target!(init: REQUEST.sow(), |input: &[u8]| REQUEST.check(input));
