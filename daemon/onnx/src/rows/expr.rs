//! Lengths and small values as polynomials, over the number of rows and whatever else is not known.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A larger polynomial becomes one symbol.
const MOST_TERMS: usize = 64;
const HIGHEST_DEGREE: usize = 12;

/// Two that are equal here are equal in every run. Two that differ may be equal all the same.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Expr(BTreeMap<Monomial, i64>);

/// Its degree, and its sorted factors. Their order is one that long division can go by.
type Monomial = (usize, Vec<Symbol>);
type Symbol = (Kind, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// The number of rows, which is at least 1.
    Rows,
    /// An integer that is not negative.
    Length,
    Integer,
    /// Its arithmetic rounds, so no identity holds for it.
    Real,
    /// Anything else that depends on the number of rows.
    OfRows,
}

impl From<i64> for Expr {
    fn from(number: i64) -> Self {
        Self::term(Vec::new(), number)
    }
}

impl Expr {
    pub fn rows() -> Self {
        Self::term(vec![(Kind::Rows, 0)], 1)
    }

    /// The same for the same `key` and `arguments`.
    pub fn opaque(kind: Kind, key: impl Hash, arguments: &[&Self]) -> Self {
        let mut hasher = DefaultHasher::new();
        (key, arguments).hash(&mut hasher);
        let kind = if arguments.iter().any(|it| it.counts_rows()) { Kind::OfRows } else { kind };
        Self::term(vec![(kind, hasher.finish())], 1)
    }

    /// Equal to no other.
    pub fn fresh(kind: Kind) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self::opaque(kind, ("fresh", MADE.fetch_add(1, Relaxed)), &[])
    }

    pub fn of_float(number: f64) -> Self {
        match number.fract() == 0.0 && number.abs() < 1e15 {
            true => Self::from(number as i64),
            false => Self::opaque(Kind::Real, number.to_bits(), &[]),
        }
    }

    fn term(factors: Vec<Symbol>, coefficient: i64) -> Self {
        let term = (coefficient != 0).then_some(((factors.len(), factors), coefficient));
        Self(term.into_iter().collect())
    }

    pub fn constant(&self) -> Option<i64> {
        match self.0.last_key_value() {
            Some(((degree, _), &coefficient)) => (*degree == 0).then_some(coefficient),
            None => Some(0),
        }
    }

    pub fn is(&self, number: i64) -> bool {
        self.constant() == Some(number)
    }

    fn has(&self, is_sought: impl Fn(Kind) -> bool) -> bool {
        self.0.keys().flat_map(|(_, factors)| factors).any(|&(kind, _)| is_sought(kind))
    }

    pub fn counts_rows(&self) -> bool {
        self.has(|kind| matches!(kind, Kind::Rows | Kind::OfRows))
    }

    pub fn is_integer(&self) -> bool {
        !self.has(|kind| kind >= Kind::Real)
    }

    /// Whether it is made of constants and lengths alone.
    pub fn is_of_lengths(&self) -> bool {
        !self.has(|kind| kind > Kind::Length)
    }

    /// As a cast to an integer leaves it.
    pub fn truncated(&self) -> Self {
        if self.is_integer() { self.clone() } else { Self::opaque(Kind::Integer, "cast", &[self]) }
    }

    /// What it is for one row, if it grows in proportion to the rows.
    pub fn per_row(&self) -> Option<Self> {
        self.divided_exactly(&Self::rows()).filter(|each| !each.counts_rows() && !each.is(0))
    }

    /// False if that cannot be told.
    pub fn is_at_least(&self, other: &Self) -> bool {
        let (difference, mut least) = (self.minus(other), 0_i128);
        for ((degree, factors), &coefficient) in &difference.0 {
            if (*degree > 0 && coefficient < 0) || factors.iter().any(|it| it.0 > Kind::Length) {
                return false;
            } else if factors.iter().all(|it| it.0 == Kind::Rows) {
                least += i128::from(coefficient);
            }
        }
        least >= 0
    }

    pub fn is_above(&self, other: &Self) -> bool {
        self.is_at_least(&other.plus(&1.into()))
    }

    pub fn plus(&self, other: &Self) -> Self {
        let terms = self.0.iter().chain(&other.0).map(|(it, &times)| Some((it.clone(), times)));
        self.combine("+", other, terms)
    }

    pub fn minus(&self, other: &Self) -> Self {
        self.plus(&other.times(&(-1).into()))
    }

    pub fn times(&self, other: &Self) -> Self {
        let product = |((_, a), &x): (&Monomial, &i64), ((_, b), &y): (&Monomial, &i64)| {
            let mut factors = [&a[..], b].concat();
            factors.sort_unstable();
            (factors.len() <= HIGHEST_DEGREE)
                .then_some(((factors.len(), factors), x.checked_mul(y)?))
        };
        let terms = self.0.iter().flat_map(|a| other.0.iter().map(move |b| product(a, b)));
        self.combine("*", other, terms)
    }

    pub fn product<'a>(factors: impl IntoIterator<Item = &'a Self>) -> Self {
        factors.into_iter().fold(1.into(), |product, factor| product.times(factor))
    }

    fn combine(
        &self,
        op: &str,
        other: &Self,
        terms: impl Iterator<Item = Option<(Monomial, i64)>>,
    ) -> Self {
        if !(self.is_integer() && other.is_integer()) {
            return Self::opaque(Kind::Real, op, &[self, other]);
        }
        let collect = || {
            let mut all = BTreeMap::new();
            for term in terms {
                let (monomial, coefficient) = term?;
                let sum: &mut i64 = all.entry(monomial).or_default();
                *sum = sum.checked_add(coefficient)?;
            }
            all.retain(|_, coefficient| *coefficient != 0);
            (all.len() <= MOST_TERMS).then_some(Self(all))
        };
        collect().unwrap_or_else(|| Self::opaque(Kind::Integer, op, &[self, other]))
    }

    /// `None` unless it leaves no remainder, whatever its symbols are.
    pub fn divided_exactly(&self, divisor: &Self) -> Option<Self> {
        let ((_, leading), &by) = divisor.0.last_key_value()?;
        let (mut rest, mut quotient) = (self.clone(), Self::default());
        for _ in 0..=MOST_TERMS {
            (rest.is_integer() && divisor.is_integer()).then_some(())?;
            let Some(((_, factors), &coefficient)) = rest.0.last_key_value() else {
                return Some(quotient);
            };
            let mut factors = factors.clone();
            for symbol in leading {
                factors.remove(factors.binary_search(symbol).ok()?);
            }
            (coefficient.checked_rem(by)? == 0).then_some(())?;
            let term = Self::term(factors, coefficient / by);
            (rest, quotient) = (rest.minus(&term.times(divisor)), quotient.plus(&term));
        }
        None
    }

    /// As integers divide, towards zero.
    pub fn divided(&self, divisor: &Self) -> Self {
        let known = || Some(self.constant()?.checked_div(divisor.constant()?)?.into());
        self.divided_exactly(divisor).or_else(known).unwrap_or_else(|| {
            let kind = match [self, divisor] {
                both if !both.iter().all(|it| it.is_integer()) => Kind::Real,
                both if both.iter().all(|it| it.is_at_least(&0.into())) => Kind::Length,
                _ => Kind::Integer,
            };
            Self::opaque(kind, "/", &[self, divisor])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A random polynomial, and its value where the symbols have these.
    fn random(random: &mut fastrand::Rng, symbols: &[(Expr, i64)], depth: u32) -> (Expr, i64) {
        if depth == 0 {
            let number = random.i64(-3..5);
            return symbols.get(random.usize(..4)).cloned().unwrap_or((number.into(), number));
        }
        let [(a, x), (b, y)] = [(); 2].map(|()| self::random(random, symbols, depth - 1));
        match random.u8(..3) {
            0 => (a.plus(&b), x + y),
            1 => (a.minus(&b), x - y),
            _ => (a.times(&b), x * y),
        }
    }

    #[test]
    fn what_it_claims_holds_for_any_values() {
        let (mut draw, mut ordered) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let symbols = [
                (Expr::rows(), draw.i64(1..5)),
                (Expr::fresh(Kind::Length), draw.i64(0..5)),
                (Expr::fresh(Kind::Integer), draw.i64(-4..5)),
            ];
            let [(a, x), (b, y)] = [2, 1].map(|depth| random(&mut draw, &symbols, depth));
            assert!(a.constant().is_none_or(|it| it == x) && (!a.is_at_least(&b) || x >= y));
            assert!(y == 0 || a.divided_exactly(&b).is_none() || x % y == 0);
            assert!(b.is(0) || a.times(&b).divided_exactly(&b) == Some(a.clone()));
            ordered += usize::from(a.is_at_least(&b));
        }
        assert!(ordered > 100);
    }
}
