#![no_main]
use pillion_daemon::fuzzing::TEXT;

libfuzzer_sys::fuzz_target!(init: TEXT.sow(), |input: &[u8]| TEXT.check(input));
