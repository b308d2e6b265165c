//! Prices and amounts of money. They are decimal, because binary fractions cannot hold a cent.

use rust_decimal::{Decimal, RoundingStrategy};

use super::Millis;

/// The price of one GPU for one hour.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Price(Decimal);

/// An amount of money. It is not rounded until [`Money::to_cents`] is called.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(pub Decimal);

impl Price {
    /// Reads a plain decimal number such as `2.50`, which must not be negative.
    pub fn parse(text: &str) -> Option<Self> {
        let price = Decimal::from_str_exact(text).ok()?;
        let mut price = (price >= Decimal::ZERO).then(|| price.abs().normalize())?;
        price.rescale(price.scale().max(Money::DECIMALS));
        Some(Self(price))
    }

    /// Returns the decimal that was written in the settings. TOML hands it over as a binary number,
    /// whose shortest form is the text that was written, if that had at most 15 digits.
    pub fn from_setting(price: f64) -> Option<Self> {
        Self::parse(&price.to_string())
    }

    /// The number has two decimals, or more if it needs them.
    pub fn per_gpu_hour(self) -> Decimal {
        self.0
    }

    pub fn cost(self, gpu_time: Millis) -> Money {
        // Dividing last keeps a cost of exactly half a cent exact.
        Money(self.0.saturating_mul(gpu_time.0.into()) / Decimal::from(Millis::HOUR.0))
    }
}

impl Money {
    pub const DECIMALS: u32 = 2;

    /// Rounds to the cent. Half a cent is rounded up.
    pub fn to_cents(self) -> Self {
        let strategy = RoundingStrategy::MidpointAwayFromZero;
        let mut rounded = self.0.round_dp_with_strategy(Self::DECIMALS, strategy);
        rounded.rescale(Self::DECIMALS);
        Self(rounded)
    }
}

impl std::iter::Sum for Money {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        Self(amounts.fold(Decimal::ZERO, |sum, amount| sum.saturating_add(amount.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_is_exact_and_half_a_cent_is_rounded_up() {
        for (case, price, milliseconds, expected) in [
            ("binary numbers give 1.00", 1.005, 3_600_000, "1.01"),
            ("binary numbers give 2.67", 2.675, 3_600_000, "2.68"),
            ("a third of an hour is half a cent", 0.015, 1_200_000, "0.01"),
            ("a millisecond less is not", 0.015, 1_199_999, "0.00"),
            ("free", 0.0, 3_600_000, "0.00"),
            ("10,000 GPUs for a year", 98_765.432_1, 315_360_000_000_000, "8651851851960.00"),
        ] {
            let cost = Price::from_setting(price).unwrap().cost(Millis(milliseconds));
            assert_eq!(cost.to_cents().0.to_string(), expected, "{case}");
        }
    }
}
