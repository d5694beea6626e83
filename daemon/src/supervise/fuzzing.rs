//! What the supervisor reads from a child that may be failing, for the fuzzers and the property
//! tests.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use pillion_models::Change;
use pillion_protocol::fuzzing::Parser;
use pillion_runtime::crash_record::{self, SENDERS, SLOT_BYTES};

use super::channel;
use super::messages::Report;

pub const CRASH_RECORD: Parser = Parser { check: slot, seeds: slot_seeds };
pub const CHANNEL: Parser = Parser { check: report, seeds: report_seeds };

/// Less than a socket holds, so that a write never blocks.
const LONGEST_REPORT: usize = 16 << 10;

fn slot(input: &[u8]) -> bool {
    let (mut slot, len) = ([0; SLOT_BYTES], input.len().min(SLOT_BYTES));
    slot[..len].copy_from_slice(&input[..len]);
    let Some(run) = crash_record::run_in(&slot) else { return false };
    let word = |at: usize| u64::from_le_bytes(slot.as_chunks().0[at]);
    assert!(run.senders.len() <= SENDERS && run.model.chars().count() as u64 <= word(2));
    assert_eq!((run.senders.len() as u64 + 1, run.fingerprint), (word(0), word(1)));
    true
}

fn slot_seeds() -> Vec<Vec<u8>> {
    vec![[[3, 7, 5].map(u64::to_le_bytes).as_flattened(), b"model"].concat()]
}

fn report(input: &[u8]) -> bool {
    let receive = |bytes: &[u8]| {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(bytes).and_then(|()| near.shutdown(Shutdown::Write)).unwrap();
        channel::receive::<Report>(&far).map(|(report, _)| report)
    };
    let Ok(report) = receive(&input[..input.len().min(LONGEST_REPORT)]) else { return false };
    let (near, far) = UnixStream::pair().unwrap();
    channel::send(&near, &report, &[None]).unwrap();
    let (again, files) = channel::receive::<Report>(&far).unwrap();
    assert_eq!(serde_json::to_value(again).unwrap(), serde_json::to_value(report).unwrap());
    assert!(matches!(files[..], [None]));
    true
}

fn report_seeds() -> Vec<Vec<u8>> {
    let reports = [
        Report::Started,
        Report::Dying("a fault".into(), Some(7)),
        Report::Model("resize".into(), Change::Offered(1000)),
    ];
    let framed = |report: Report| {
        let json = serde_json::to_vec(&report).unwrap();
        [&(json.len() as u32).to_le_bytes()[..], &json].concat()
    };
    reports.map(framed).into()
}
