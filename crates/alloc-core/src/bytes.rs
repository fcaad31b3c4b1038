//! Byte counts as people write them.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A byte count that prints and parses with a unit.
///
/// `KB`, `MB`, `GB` and `TB` are powers of 1000; `KiB` to `TiB`, and `K` to `T`, of 1024.
///
/// ```
/// # use millpond_alloc_core::Bytes;
/// assert_eq!("1.5 GB".parse::<Bytes>()?, Bytes(1_500_000_000));
/// assert_eq!(Bytes(24 << 30).to_string(), "24 GiB");
/// # Ok::<(), millpond_alloc_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let power = self.0.checked_ilog2().unwrap_or(0) / 10;
        let unit = 1u64 << (10 * power);
        let value = self.0 as f64 / unit as f64;
        let decimals = if self.0.is_multiple_of(unit) { 0 } else { 1 + usize::from(value < 10.0) };
        f.pad(&format!("{value:.decimals$} {}", UNITS[power as usize]))
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |why| Error::Invalid(format!("{text:?} is not a size: {why}"));
        let spelling = || bad("write bytes, or a number and a unit such as 24GiB or 1.5 GB");
        let trimmed = text.trim();
        let digits_end = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, unit) = trimmed.split_at(digits_end.unwrap_or(trimmed.len()));
        let unit = unit_size(&unit.trim().to_ascii_lowercase()).ok_or_else(spelling)?;
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || whole.len() + fraction.len() == 0 {
            return Err(spelling());
        }
        if unit == 1 && !fraction.is_empty() {
            return Err(bad("bytes come in whole numbers"));
        }
        // Integer arithmetic keeps counts above 2^53 exact.
        let scaled = || {
            let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
            let scale = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
            u64::try_from(digits.checked_mul(unit)? / scale).ok()
        };
        scaled().map(Self).ok_or_else(|| bad("it does not fit in 64 bits"))
    }
}

fn unit_size(unit: &str) -> Option<u128> {
    if matches!(unit, "" | "b") {
        return Some(1);
    }
    let (prefix, suffix) = unit.split_at_checked(1)?;
    let power = "kmgtpe".find(prefix)? as u32 + 1;
    match suffix {
        "b" => Some(1000u128.pow(power)),
        "" | "i" | "ib" => Some(1024u128.pow(power)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_parse_exactly() {
        for (text, bytes) in [
            ("0", 0),
            (" 512 b ", 512),
            ("24GiB", 24 << 30),
            ("1.5 GB", 1_500_000_000),
            (".5k", 512),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused_by_name() {
        for text in ["", "GiB", "-1", "1,024", "1.5", "1.2.3 MB", "1e9", "16 EiB", "3 é"] {
            let message = text.parse::<Bytes>().unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?}")), "{message}");
        }
    }

    #[test]
    fn counts_print_with_a_fitting_unit() {
        let printed = [0, 1023, 1536, 768 << 20, 20_830_591_386].map(|n| Bytes(n).to_string());
        assert_eq!(printed, ["0 B", "1023 B", "1.50 KiB", "768 MiB", "19.4 GiB"]);
    }
}
