//! The ways to make one block of a batch's rows, each followed by one read of the block.

use std::hint::black_box;
use std::time::Duration;

use anyhow::{Context, Result};
use pillion_memory::{Region, Runs, Span};

use crate::compare::{Race, Schedule};

const ROWS: usize = 4;
const SCHEDULE: Schedule =
    Schedule { rounds: 9, turn: Duration::from_millis(60), warm_up: Duration::from_millis(10) };

pub fn run() -> Result<()> {
    for kib in [588, 1200, 4800, 12_288] {
        let row = || -> Result<Span> {
            let (_file, row) = Region::create(kib << 10)?;
            row.fill(&[1])?;
            Ok(row)
        };
        let rows: Vec<_> = (0..ROWS).map(|_| row()).collect::<Result<_>>()?;
        let block = || Span::private(ROWS * (kib << 10));
        let (plain, huge) = (block()?, block()?.with_huge_pages());
        let mut race = Race::new();
        race.run(
            &SCHEDULE,
            [&mut || copy(&rows, &plain), &mut || copy(&rows, &huge), &mut || {
                read(&Span::side_by_side(&rows).context("the kernel refuses to map them")?)
            }],
        )?;
        race.report(
            &format!("joining {ROWS} rows of {kib} KiB"),
            ["copied", "copied into huge pages", "mapped side by side"],
        );
    }
    Ok(())
}

fn copy(rows: &[Span], block: &Span) -> Result<()> {
    for (at, row) in rows.iter().enumerate() {
        block.copy_from(row, Runs::one(at * row.len(), 0, row.len()))?;
    }
    read(block)
}

fn read(block: &Span) -> Result<()> {
    let mut page = [0; 4096];
    for at in (0..block.len()).step_by(page.len()) {
        block.read(at, black_box(&mut page))?;
    }
    Ok(())
}
