//! Numbers as people read them.

pub fn bytes(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut text = format!("{bytes} B");
    for unit in ["KiB", "MiB", "GiB", "TiB", "PiB"] {
        // Not 1024, which would let a value round to `1024.0`.
        if value < 1023.95 {
            break;
        }
        value /= 1024.0;
        text = format!("{value:.1} {unit}");
    }
    text
}

pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_take_the_largest_unit_that_they_fill() {
        let sizes = [0, 1023, 1536, (1 << 20) - 1, 3 << 30];
        assert_eq!(sizes.map(bytes), ["0 B", "1023 B", "1.5 KiB", "1.0 MiB", "3.0 GiB"]);
    }
}
