#![no_main]
use pillion_daemon::fuzzing::REPOSITORY;

libfuzzer_sys::fuzz_target!(init: REPOSITORY.sow(), |input: &[u8]| REPOSITORY.check(input));
