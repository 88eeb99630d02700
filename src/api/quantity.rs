//! Kubernetes quantities (`500m`, `1.5Gi`, `1e9`) as exact integers.

/// Larger amounts are clamped to this. It far exceeds any instance's capacity, and thousands of them add up without
/// overflow.
pub const MAX: i64 = 1 << 50;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity, such as 500m, 2 or 1.5Gi")]
pub struct InvalidQuantity(pub String);

/// The quantity in whole units, rounded away from zero.
pub fn parse_units(text: &str) -> Result<i64, InvalidQuantity> {
    parse_scaled(text, 0).ok_or_else(|| InvalidQuantity(text.into()))
}

/// The quantity in thousandths, rounded away from zero.
pub fn parse_millis(text: &str) -> Result<i64, InvalidQuantity> {
    parse_scaled(text, 3).ok_or_else(|| InvalidQuantity(text.into()))
}

fn parse_scaled(text: &str, scale: i64) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number_ends = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_ends);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return None;
    }
    let (binary_exponent, decimal_exponent) = parse_suffix(suffix)?;
    let mut decimal_exponent = decimal_exponent + scale - fraction.len() as i64;
    let (mut digits, mut dropped) = (0u128, false);
    for digit in whole.bytes().chain(fraction.bytes()) {
        if digits < 10u128.pow(18) {
            digits = digits * 10 + u128::from(digit - b'0');
        } else {
            decimal_exponent += 1;
            dropped |= digit != b'0';
        }
    }
    let value = (digits + u128::from(dropped)) << binary_exponent;
    let power = 10u128.saturating_pow(decimal_exponent.unsigned_abs().min(40) as u32);
    let value = if decimal_exponent < 0 { value.div_ceil(power) } else { value.saturating_mul(power) };
    let value = value.min(MAX as u128) as i64;
    Some(if text.starts_with('-') { -value } else { value })
}

/// The powers of two and of ten that a suffix stands for.
fn parse_suffix(suffix: &str) -> Option<(u32, i64)> {
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|s| *s == suffix);
    let binary = || ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|s| *s == suffix);
    let exponent = || suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok();
    decimal
        .map(|index| (0, index as i64 * 3 - 9))
        .or_else(|| binary().map(|index| (10 + index as u32 * 10, 0)))
        .or_else(|| exponent().map(|decimal_exponent| (0, decimal_exponent.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_parses_to_the_exact_amount() {
        for (text, amount) in [
            ("0", 0),
            ("+7", 7),
            ("-2k", -2000),
            ("1.5Gi", 3 << 29),
            ("1e9", 1_000_000_000),
            ("12E-1", 2),
            ("100m", 1),
            (".5Ki", 512),
            ("1e30", MAX),
            ("8Ei", MAX),
            ("1e-2000000000", 1),
            ("1.00000000000000000000000001", 2),
        ] {
            assert_eq!(parse_units(text), Ok(amount), "{text}");
        }
        assert_eq!(parse_millis("0.5"), Ok(500));
        assert_eq!(parse_millis("1500u"), Ok(2));
    }

    #[test]
    fn invalid_quantities_are_rejected() {
        for text in ["", ".", "Gi", "1.2.3", "1 Gi", "1GB", "1K", "1e", "--1", "1,5"] {
            assert_eq!(parse_units(text), Err(InvalidQuantity(text.into())));
        }
    }
}
