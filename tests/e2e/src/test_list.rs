//! The lists that select tests for a quick run and for the old kernel.

/// If set, the end-to-end suites run only the tests of [`TestList::QUICK`].
pub const QUICK: &str = "E2E_QUICK";

/// A file of patterns, one on each line.
pub struct TestList {
    pub file: &'static str,
    text: &'static str,
}

impl TestList {
    pub const QUICK: Self = Self { file: "quick.list", text: include_str!("../quick.list") };
    pub const OLD_KERNEL: Self =
        Self { file: "old-kernel.list", text: include_str!("../old-kernel.list") };

    pub fn patterns(&self) -> impl Iterator<Item = &'static str> {
        self.text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
    }

    /// The index of the first pattern that selects the test.
    pub fn position(&self, suite: &str, name: &str) -> Option<usize> {
        self.patterns().position(|pattern| pattern_selects(pattern, suite, name))
    }
}

/// Whether `SUITE/NAME` contains each word of `pattern`. A word that ends in `$` must end the name.
pub fn pattern_selects(pattern: &str, suite: &str, name: &str) -> bool {
    let whole = format!("{suite}/{name}$");
    pattern.split_whitespace().all(|word| whole.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_needs_every_word_and_a_dollar_anchors_the_end() {
        let selects = |pattern| pattern_selects(pattern, "cases", "fork::cuda_same_root");
        assert!(selects("cases/fork cuda_same") && selects("_root$"));
        assert!(!selects("cases/ rocm6") && !selects("cuda_same$"));
    }
}
