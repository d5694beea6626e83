//! The frames of a steady prepared call, each built once. Filling in its numbers is far quicker
//! than building one, and a frame that differs from it only in those needs no verifying.

use once_cell::race::OnceBox;

use crate::message::{Body, Builder, Envelope, finish};
use crate::{Stats, body, wire};

const WORDS: usize = 17;
/// The most that a template has.
const NUMBERS: usize = 9;

/// Writes a template's body from the first of these numbers.
type BodyWriter = fn(&mut Builder, [u64; NUMBERS]) -> Body;

struct Templates {
    nothing: FrameTemplate<1>,
    repeat: FrameTemplate<3>,
    bare_reply: FrameTemplate<9>,
}

/// A whole frame.
#[derive(Clone, Copy)]
pub struct FixedFrame {
    words: [[u8; 8]; WORDS],
    len: usize,
}

/// The first of its `N` numbers is the message's id.
struct FrameTemplate<const N: usize> {
    blank: FixedFrame,
    /// For each word, the bits that belong to numbers.
    holes: [u64; WORDS],
    /// For each number, its word and its bits there.
    places: [(usize, u64); N],
}

impl FixedFrame {
    /// An empty `Return`.
    pub(crate) fn nothing() -> Self {
        templates().nothing.fill([0])
    }

    pub fn repeat(id: u64, call: u64, timeout_us: u64) -> Self {
        templates().repeat.fill([id, call, timeout_us])
    }

    /// An `InferReply` that lists no outputs.
    pub fn bare_reply(id: u64, stats: &Stats) -> Self {
        let stats = stats.arguments();
        templates().bare_reply.fill([
            id,
            stats.batch_size.into(),
            stats.batch_reason.0.into(),
            stats.bytes_copied,
            stats.queue_ns,
            stats.compute_ns,
            stats.fallback.0.into(),
            stats.device as u64,
            stats.replay.0.into(),
        ])
    }

    pub fn bytes(&self) -> &[u8] {
        &self.words.as_flattened()[..self.len]
    }

    fn word(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.words[at])
    }
}

/// If so, it is a valid message.
pub fn matches_template(frame: &[u8]) -> bool {
    templates().repeat.matches(frame) || templates().bare_reply.matches(frame)
}

/// The id and the stats in a frame from [`FixedFrame::bare_reply`].
pub fn read_bare_reply(frame: &[u8]) -> Option<(u64, Stats)> {
    let numbers = templates().bare_reply.read(frame)?;
    Some((numbers[0], Stats::of(&stats_in(numbers))))
}

fn templates() -> &'static Templates {
    // It has no lock that a child of `fork` could find taken.
    static ALL: OnceBox<Templates> = OnceBox::new();
    ALL.get_or_init(|| {
        Box::new(Templates {
            nothing: FrameTemplate::new(|builder, _| body!(builder, Return, ReturnArgs {})),
            repeat: FrameTemplate::new(|builder, [_, call, timeout_us, ..]| {
                body!(builder, Repeat, RepeatArgs { call, timeout_us })
            }),
            bare_reply: FrameTemplate::new(bare_reply),
        })
    })
}

fn bare_reply(builder: &mut Builder, numbers: [u64; NUMBERS]) -> Body {
    let stats = Some(wire::Stats::create(builder, &stats_in(numbers)));
    body!(builder, InferReply, InferReplyArgs { stats, outputs: None, steps: None })
}

fn stats_in(numbers: [u64; NUMBERS]) -> wire::StatsArgs {
    let [_, size, reason, bytes_copied, queue_ns, compute_ns, fallback, device, replay] = numbers;
    wire::StatsArgs {
        batch_size: size as u32,
        batch_reason: wire::BatchReason(reason as u8),
        bytes_copied,
        queue_ns,
        compute_ns,
        fallback: wire::Fallback(fallback as u8),
        device: device as i32,
        replay: wire::Replay(replay as u8),
    }
}

/// Fills in the place of each number, and gives the blank frame and its holes.
#[cold]
#[inline(never)]
fn find_fields(body: BodyWriter, places: &mut [(usize, u64)]) -> (FixedFrame, [u64; WORDS]) {
    let build = |numbers: [u64; NUMBERS]| {
        let mut builder = Builder::new();
        let body = body(&mut builder, numbers);
        finish(&mut builder, &Envelope::new(numbers[0]), body);
        let (frame, mut words) = (builder.finished_data(), [[0; 8]; WORDS]);
        words.as_flattened_mut()[..frame.len()].copy_from_slice(frame);
        FixedFrame { words, len: frame.len() }
    };
    // Neither 1 nor its complement is any field's default, which would be left out.
    let (mut blank, mut holes) = (build([1; NUMBERS]), [0; WORDS]);
    for (number, place) in places.iter_mut().enumerate() {
        let other = build(std::array::from_fn(|at| if at == number { !1 } else { 1 }));
        let changes = (0..WORDS).map(|at| (at, blank.word(at) ^ other.word(at)));
        *place = changes.max_by_key(|&(_, bits)| bits).unwrap_or_default();
    }
    for &mut (at, bits) in places {
        holes[at] |= bits;
        blank.words[at] = (blank.word(at) & !bits).to_le_bytes();
    }
    (blank, holes)
}

impl<const N: usize> FrameTemplate<N> {
    fn new(body: BodyWriter) -> Self {
        let mut places = [(0, 0); N];
        let (blank, holes) = find_fields(body, &mut places);
        Self { blank, holes, places }
    }

    fn fill(&self, numbers: [u64; N]) -> FixedFrame {
        let mut frame = self.blank;
        for (&(at, bits), number) in self.places.iter().zip(numbers) {
            frame.words[at] =
                (frame.word(at) | number << bits.trailing_zeros() & bits).to_le_bytes();
        }
        frame
    }

    fn matches(&self, frame: &[u8]) -> bool {
        if frame.len() != self.blank.len {
            return false;
        }
        // With no early exit, this compares several words at once.
        let (words, mut changed) = (frame.as_chunks().0, 0);
        for ((&word, &blank), holes) in words.iter().zip(&self.blank.words).zip(&self.holes) {
            changed |= (u64::from_le_bytes(word) & !holes) ^ u64::from_le_bytes(blank);
        }
        changed == 0 && frame.len().is_multiple_of(8)
    }

    /// The numbers that were filled in, if it matches.
    fn read(&self, frame: &[u8]) -> Option<[u64; N]> {
        let words = self.matches(frame).then_some(frame.as_chunks().0)?;
        let mut numbers = [0; N];
        for (number, &(at, bits)) in numbers.iter_mut().zip(&self.places) {
            *number = (u64::from_le_bytes(words[at]) & bits) >> bits.trailing_zeros();
        }
        Some(numbers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BatchReason, Fallback, Replay};

    fn fully_verified(frame: &[u8]) -> wire::Message<'_> {
        wire::size_prefixed_root_as_message(frame).unwrap()
    }

    #[test]
    fn a_filled_template_is_an_ordinary_message() {
        for number in [0, 1, 0x0102_0304_0506_0708, u64::MAX] {
            let frame = FixedFrame::repeat(number, !number, number / 3);
            let message = fully_verified(frame.bytes());
            let repeat = message.body_as_repeat().unwrap();
            assert!(matches_template(frame.bytes()) && !message.more());
            assert_eq!(
                [message.id(), repeat.call(), repeat.timeout_us()],
                [number, !number, number / 3]
            );
        }
        let busy = Stats {
            batch_size: u32::MAX,
            batch_reason: BatchReason::Enough,
            bytes_copied: 1 << 40,
            queue_us: 1.5,
            compute_us: 7e9,
            fallback: Some(Fallback::Cpu),
            device: Some(3),
            replay: None,
        };
        use Replay::*;
        let replays = [Replayed, Pending, Limit, Unsupported, Mismatch, Off, Other];
        let on_a_gpu = replays.map(|replay| Stats { replay: Some(replay), ..busy });
        for stats in [Stats::default(), busy].into_iter().chain(on_a_gpu) {
            let frame = FixedFrame::bare_reply(9, &stats);
            let reply = fully_verified(frame.bytes()).body_as_infer_reply().unwrap();
            assert!(matches_template(frame.bytes()) && reply.outputs().is_none());
            assert_eq!(reply.stats().unwrap().decode(), stats);
            assert_eq!(read_bare_reply(frame.bytes()), Some((9, stats)));
        }
    }

    #[test]
    fn only_the_bytes_of_its_numbers_may_differ() {
        let frames = [FixedFrame::repeat(1, 2, 3), FixedFrame::bare_reply(1, &Stats::default())];
        for (frame, bytes_of_numbers) in frames.iter().zip([24, 43]) {
            let still_matches = |&bit: &usize| {
                let mut changed = frame.bytes().to_vec();
                changed[bit / 8] ^= 1 << (bit % 8);
                matches_template(&changed) && fully_verified(&changed).returned().is_none()
            };
            assert_eq!((0..8 * frame.len).filter(still_matches).count(), 8 * bytes_of_numbers);
            assert!(!matches_template(&frame.bytes()[..frame.len - 8]));
        }
    }
}
