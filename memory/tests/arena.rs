use pillion_memory::{ALIGNMENT, Arena, Block, Error};
use proptest::prelude::*;

const MIB: usize = 1 << 20;

#[test]
fn growing_retires_the_regions_that_stand_empty() {
    let mut arena = Arena::new(1024 * MIB);
    drop(arena.allocate(MIB, || 1).unwrap());
    let (_block, growth) = arena.allocate(100 * MIB, || 2).unwrap();
    assert_eq!(growth.unwrap().retired, [1]);
    assert!(arena.region(1).is_none() && arena.region(2).is_some());
}

#[test]
fn the_limit_holds_until_a_block_comes_back() {
    let mut arena = Arena::new(64 * MIB);
    let held = arena.allocate(40 * MIB, || 1).unwrap();
    assert!(matches!(arena.allocate(40 * MIB, || 2), Err(Error::OverLimit { .. })));
    assert!(matches!(arena.allocate(usize::MAX, || 2), Err(Error::OverLimit { .. })));
    drop(held);
    assert!(arena.allocate(40 * MIB, || 2).unwrap().1.is_none());
}

proptest! {
    #[test]
    fn live_blocks_are_aligned_and_never_overlap(
        steps in prop::collection::vec((prop_oneof![0..1000_usize, 0..20 * MIB], any::<Option<prop::sample::Index>>()), 1..40),
    ) {
        let mut arena = Arena::new(8192 * MIB);
        let mut live: Vec<Block> = Vec::new();
        for (id, (len, freed)) in steps.into_iter().enumerate() {
            let (block, _) = arena.allocate(len, || id as u64).unwrap();
            prop_assert_eq!(block.span().len(), len);
            prop_assert_eq!(block.span().as_ptr().addr() % ALIGNMENT, 0);
            prop_assert!(live.iter().all(|other| !other.span().overlaps(block.span())));
            prop_assert!(live.iter().all(|other| arena.region(other.region()).is_some()));
            live.push(block);
            if let Some(index) = freed {
                live.swap_remove(index.index(live.len()));
            }
        }
    }
}
