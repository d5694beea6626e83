//! One call's input and output, and whether the answer in it is right.

use anyhow::{Result, bail, ensure};
use pillion::{Model, Request};

use super::buffer::Buffer;
use super::model::{self, INPUT, OUTPUT, ROW_BYTES};

const TOLERANCE: f32 = 1e-3;

pub struct Binding {
    pub input: Buffer,
    pub output: Buffer,
}

impl Binding {
    /// Gives the new input, and fills the output with NaNs.
    pub fn prepare(&self) -> Result<Vec<u8>> {
        let row = model::random_row();
        self.input.write(&row)?;
        self.output.write(&[0xff; ROW_BYTES])?;
        Ok(row)
    }

    pub fn request<'a>(&self, model: &'a Model) -> Request<'a> {
        model.request().input(INPUT, &self.input.view).output_into(OUTPUT, &self.output.view)
    }

    pub fn compare_with(&self, expected: &[u8]) -> Result<()> {
        compare(&self.output.read()?, expected)
    }
}

pub fn compare(got: &[u8], expected: &[u8]) -> Result<()> {
    let floats = |bytes: &[u8]| {
        bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect::<Vec<_>>()
    };
    let (got, expected) = (floats(got), floats(expected));
    ensure!(got.len() == expected.len(), "expected {} values, got {}", expected.len(), got.len());
    // A NaN is close to nothing.
    let is_close = |at: usize| (got[at] - expected[at]).abs() <= TOLERANCE;
    let wrong: Vec<_> = (0..got.len()).filter(|&at| !is_close(at)).collect();
    let Some(&at) = wrong.first() else { return Ok(()) };
    bail!(
        "wrong answer: {} of {} values differ; number {at} is {}, and the CPU gives {}",
        wrong.len(),
        got.len(),
        got[at],
        expected[at]
    )
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn only_rounding_passes_for_the_same_answer() {
        let bytes =
            |values: &[f32]| values.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
        let check = |got: &[f32]| compare(&bytes(got), &bytes(&[1.0, 2.0]));
        assert!(check(&[1.0, 2.0001]).is_ok());
        assert!(check(&[1.0, 2.1]).unwrap_err().to_string().contains("number 1 is 2.1"));
        assert!(check(&[f32::NAN, 2.0]).is_err() && check(&[1.0]).is_err());
    }
}
