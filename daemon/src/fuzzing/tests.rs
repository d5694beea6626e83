use std::cell::Cell;

use pillion_protocol::fuzzing::Target;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;

#[derive(Clone, Debug)]
enum Damage {
    Set(u8),
    Flip(u8),
    Insert(&'static [u8]),
    Remove(usize),
    Repeat(usize),
    Cut,
}

impl Damage {
    fn any() -> impl Strategy<Value = Self> {
        const WORDS: &[&[u8]] = &[b"\xff\xff\xff\x7f", b"99999999999", b"-", b"\n", b"\xc3\xa9"];
        prop_oneof![
            3 => any::<u8>().prop_map(Self::Set),
            3 => (0..8_u8).prop_map(Self::Flip),
            1 => select(WORDS).prop_map(Self::Insert),
            1 => (1..8_usize).prop_map(Self::Remove),
            1 => (1..32_usize).prop_map(Self::Repeat),
            1 => Just(Self::Cut),
        ]
    }

    fn apply(&self, bytes: &mut Vec<u8>, place: Index) {
        if bytes.is_empty() {
            return;
        }
        let (at, end) = (place.index(bytes.len()), bytes.len());
        match *self {
            Self::Set(byte) => bytes[at] = byte,
            Self::Flip(bit) => bytes[at] ^= 1 << bit,
            Self::Insert(word) => drop(bytes.splice(at..at, word.iter().copied())),
            Self::Remove(len) => drop(bytes.drain(at..end.min(at + len))),
            Self::Repeat(len) => drop(bytes.splice(at..at, bytes[at..end.min(at + len)].to_vec())),
            Self::Cut => bytes.truncate(at),
        }
    }
}

fn check_damaged_seeds(target: &Target) {
    for (number, parser) in target.0.iter().enumerate() {
        let seeds = (parser.seeds)();
        for seed in &seeds {
            assert!((parser.check)(seed), "parser {number} refuses {}", seed.escape_ascii());
        }
        let damage = prop::collection::vec((Damage::any(), any::<Index>()), 1..4);
        let accepted = Cell::new(0);
        let outcome = TestRunner::default().run(&(select(seeds), damage), |(mut input, damage)| {
            damage.iter().for_each(|(damage, place)| damage.apply(&mut input, *place));
            accepted.set(accepted.get() + usize::from((parser.check)(&input)));
            Ok(())
        });
        assert_eq!(outcome.map_err(|failure| failure.to_string()), Ok(()), "parser {number}");
        assert!(accepted.get() > 0, "no input reached the checks behind parser {number}");
    }
}

macro_rules! properties {
    ($($name:ident $target:ident,)*) => {$(
        #[test]
        fn $name() {
            check_damaged_seeds(&super::$target);
        }
    )*};
}

properties! {
    damaged_messages MESSAGES,
    damaged_rings RING,
    damaged_requests REQUEST,
    damaged_configuration CONFIG,
    damaged_repositories REPOSITORY,
    damaged_gateway_requests GATEWAY,
    damaged_onnx_files ONNX,
    damaged_programs PROGRAMS,
    damaged_arrays ARRAYS,
    damaged_text TEXT,
}
