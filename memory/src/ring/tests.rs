use std::collections::VecDeque;
use std::sync::Arc;

use loom::sync::atomic as checked;
use loom::thread;
use proptest::prelude::*;

use super::*;

/// Two lines, so that a few frames wrap around and fill it.
#[derive(Clone)]
struct Checked(Arc<Vec<checked::AtomicU64>>);

impl Words for Checked {
    const LINES: usize = 2;

    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.0[at].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.0[at].store(value, order);
    }

    fn replace(&self, at: usize, old: u64, new: u64) -> bool {
        self.0[at].compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }

    fn fence() {
        checked::fence(SeqCst);
    }
}

fn checked_ring() -> (Writer<Checked>, Reader<Checked>) {
    let words = (0..FIRST_LINE + Checked::LINES * LINE_WORDS).map(|_| checked::AtomicU64::new(0));
    let words = Checked(Arc::new(words.collect()));
    (Writer::new(words.clone()), Reader::new(words))
}

fn drain<W: Words>(reader: &mut Reader<W>) -> Vec<(Vec<u8>, u32)> {
    let mut frames = Vec::new();
    while let Some(record) = reader.peek() {
        frames.push((reader.pop(record, &mut Vec::new()).unwrap().to_vec(), record.tag));
    }
    reader.free();
    frames
}

#[test]
fn in_any_interleaving_frames_come_whole_and_in_order() {
    loom::model(|| {
        let (mut writer, mut reader) = checked_ring();
        let frames = [(vec![1; 8], 1), (vec![2; 3], 2), (vec![3; LINE_BYTES + 1], 3)];
        let writing = thread::spawn(move || {
            frames.into_iter().filter(|(frame, tag)| writer.push(frame, *tag)).collect::<Vec<_>>()
        });
        let mut received = [drain(&mut reader), drain(&mut reader)].concat();
        let sent = writing.join().unwrap();
        received.extend(drain(&mut reader));
        assert_eq!(received, sent);
    });
}

#[test]
fn in_any_interleaving_a_reader_that_parks_sees_each_frame_or_is_woken() {
    loom::model(|| {
        let (mut writer, mut reader) = checked_ring();
        reader.watch();
        let writing = thread::spawn(move || {
            [1, 2].map(|tag| writer.push(&[], tag) && writer.must_wake()).contains(&true)
        });
        reader.park();
        let seen = drain(&mut reader).len();
        assert!(writing.join().unwrap() || seen == 2);
    });
}

fn rings() -> (Span, Writer, Reader) {
    let region = Span::private(RINGS_BYTES).unwrap();
    let (writer, reader) = (of_client(&region).unwrap().0, of_daemon(&region).unwrap().1);
    (region, writer, reader)
}

#[test]
fn a_writer_that_ignores_the_reader_is_cut_off_after_one_ring() {
    let (_region, mut writer, mut reader) = rings();
    let mut take_one = || {
        writer.lines_read = writer.lines_written;
        assert!(writer.push(&[7], 0));
        reader.pop(reader.peek().unwrap(), &mut Vec::new()).map(<[u8]>::to_vec)
    };
    (0..Shared::LINES).for_each(|_| assert_eq!(take_one().unwrap(), [7]));
    assert_eq!(take_one(), Err(Overrun));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    /// The bytes of the frames look like headers of either lap.
    #[test]
    fn it_is_a_queue_over_many_laps(
        steps in prop::collection::vec((prop_oneof![0..130_usize, 0..FRAME_BYTES + 9], 1..3_u8, 0..30), 200),
    ) {
        let (_region, mut writer, mut reader) = rings();
        let mut queued = VecDeque::<(Vec<u8>, u32)>::new();
        for (tag, (len, lap, luck)) in (0..).zip(steps) {
            let frame: Vec<u8> = [tag as u8, 0, lap, 0].into_iter().cycle().take(len).collect();
            let used: u64 = queued.iter().map(|(frame, _)| lines_for(frame.len())).sum();
            let fits = len <= FRAME_BYTES && used + lines_for(len) <= Shared::LINES as u64;
            prop_assert_eq!(writer.push(&frame, tag), fits);
            queued.extend(fits.then_some((frame, tag)));
            if luck == 0 {
                prop_assert_eq!(drain(&mut reader), Vec::from(std::mem::take(&mut queued)));
            }
        }
    }
}
