#![no_main]
use pillion_daemon::fuzzing::CONFIG;

libfuzzer_sys::fuzz_target!(init: CONFIG.sow(), |input: &[u8]| CONFIG.check(input));
