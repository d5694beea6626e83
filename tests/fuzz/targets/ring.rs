#![no_main]
use pillion_daemon::fuzzing::RING;

libfuzzer_sys::fuzz_target!(init: RING.sow(), |input: &[u8]| RING.check(input));
