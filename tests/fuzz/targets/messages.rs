#![no_main]
use pillion_daemon::fuzzing::MESSAGES;

libfuzzer_sys::fuzz_target!(init: MESSAGES.sow(), |input: &[u8]| MESSAGES.check(input));
