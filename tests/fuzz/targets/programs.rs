#![no_main]
use pillion_daemon::fuzzing::PROGRAMS;

libfuzzer_sys::fuzz_target!(init: PROGRAMS.sow(), |input: &[u8]| PROGRAMS.check(input));
