//! Who runs a case, and on which of the agent's back ends.
//!
//! Every mirrored leg runs with the default [`Setup`]. The other setups, and HIP's legs without a
//! mirror, are dealt out over the cases by name, so that each is covered at a fraction of the cost.

use crate::case::{Case, Leg, Runtime};

/// Whether `E2E_MATRIX=all` asks for every combination, in place of a sample.
pub fn is_whole_matrix() -> bool {
    std::env::var_os("E2E_MATRIX").is_some_and(|value| value == "all")
}

/// The default is the usual one: an ordinary user, and the back end that the agent chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    pub root: bool,
    pub mprotect: bool,
}

impl Setup {
    const ROOT: Self = Self { root: true, mprotect: false };
    const MPROTECT: Self = Self { root: false, mprotect: true };
    const ROOT_MPROTECT: Self = Self { root: true, mprotect: true };

    /// What a test's name ends with.
    pub fn suffix(self) -> String {
        let words = [(self.mprotect, "_mprotect"), (self.root, "_root")];
        words.into_iter().filter_map(|(applies, word)| applies.then_some(word)).collect()
    }

    /// The runs of `case` on `runtime`: every combination if `all`, and otherwise its share.
    pub fn runs(case: &Case, runtime: Runtime, all: bool) -> Vec<(Leg, Self)> {
        let legs = case.legs(runtime);
        let with = |legs: &[Leg], setups: &[Self]| -> Vec<_> {
            legs.iter().flat_map(|&leg| setups.iter().map(move |&setup| (leg, setup))).collect()
        };
        if case.locks_memory() {
            return with(&legs, &[Self::ROOT, Self::ROOT_MPROTECT]);
        }
        let mut runs = with(&legs, &[Self::default()]);
        let mirrored: Vec<_> =
            legs.into_iter().filter(|leg| matches!(leg, Leg::Same | Leg::Rewrite)).collect();
        if mirrored.is_empty() {
            return runs;
        }
        let lot: usize = case.name.bytes().map(usize::from).sum();
        // A HIP runtime takes ten times as long to start as a case takes to run.
        let is_on = |stack| !case.legs(stack).is_empty();
        if !all && runtime != Runtime::Cuda && is_on(Runtime::Rocm5) && is_on(Runtime::Rocm6) {
            let stack = [Runtime::Rocm5, Runtime::Rocm6][lot % 2];
            let control = [Leg::NoAgent, Leg::Host][lot / 2 % 2];
            runs.retain(|(leg, _)| mirrored.contains(leg) || (runtime, *leg) == (stack, control));
        }
        if case.back_end().is_some() {
            return runs;
        }
        let leg = |turn: usize| mirrored[turn % mirrored.len()];
        // The random programs find the most, and so get everything.
        if all || (runtime == Runtime::Cuda && case.name.starts_with("random_")) {
            runs.extend(with(&mirrored, &[Self::MPROTECT, Self::ROOT, Self::ROOT_MPROTECT]));
        } else if runtime == Runtime::Cuda {
            runs.push((leg(lot), [Self::MPROTECT, Self::ROOT_MPROTECT][lot / 2 % 2]));
            runs.extend(lot.is_multiple_of(5).then(|| (leg(lot + 1), Self::ROOT)));
        } else if runtime == Runtime::Rocm6 && lot.is_multiple_of(11) {
            runs.push((leg(lot), Self::MPROTECT));
        }
        runs
    }
}
