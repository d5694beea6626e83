/// Bytes read as decisions, to build inputs that changing a file's bytes would seldom reach. Zeros
/// follow the last byte.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn flag(&mut self) -> bool {
        self.byte() % 2 == 1
    }

    pub fn below(&mut self, end: usize) -> usize {
        usize::from(self.byte()) % end
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly near zero, and else near a power of two or at a limit.
    pub fn number(&mut self) -> i64 {
        match self.byte() {
            small @ ..200 => i64::from(small % 8),
            negative @ 200..220 => 199 - i64::from(negative),
            220..250 => (1_i64 << self.below(64)).wrapping_add(self.pick(&[0, -1, 1])),
            _ => self.pick(&[i64::MAX, i64::MIN]),
        }
    }

    pub fn list<T>(&mut self, most: usize, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| item(self)).collect()
    }
}
