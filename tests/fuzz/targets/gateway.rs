#![no_main]
use pillion_daemon::fuzzing::GATEWAY;

libfuzzer_sys::fuzz_target!(init: GATEWAY.sow(), |input: &[u8]| GATEWAY.check(input));
