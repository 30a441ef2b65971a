//! The case matrix: runtime, leg, user, fault back end and SVM.
//!
//! Every mirrored leg always runs with the default [`Setup`]. The other setups, and HIP's legs
//! without a mirror, rotate with the seed: any [`PERIOD`] consecutive seeds run all of them.

use std::fmt;

use crate::case::{Case, Leg, Runtime};

/// A multiple of every modulus in [`Combination::is_sampled`].
const PERIOD: usize = 180;

/// The default is the usual one: an ordinary user, and the back end that the agent chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Setup {
    pub root: bool,
    pub mprotect: bool,
    /// On HIP, the kernel driver has no shared virtual memory.
    pub without_svm: bool,
}

impl Setup {
    const DEFAULT: Self = Self { root: false, mprotect: false, without_svm: false };
    const ROOT: Self = Self { root: true, ..Self::DEFAULT };
    const MPROTECT: Self = Self { mprotect: true, ..Self::DEFAULT };
    const ROOT_MPROTECT: Self = Self { root: true, ..Self::MPROTECT };
    const WITHOUT_SVM: Self = Self { without_svm: true, ..Self::DEFAULT };
    const NON_DEFAULT: [Self; 3] = [Self::MPROTECT, Self::ROOT, Self::ROOT_MPROTECT];
}

/// One way to run a case. It is displayed as in a test's name: `cuda_same_mprotect_root`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Combination {
    pub runtime: Runtime,
    pub leg: Leg,
    pub setup: Setup,
}

impl Combination {
    /// Every combination that `case` allows.
    pub fn all(case: &Case) -> Vec<Self> {
        let mut all = Vec::new();
        for runtime in Runtime::tested() {
            for leg in case.legs(runtime) {
                let mut setups = if case.locks_memory() {
                    vec![Setup::ROOT, Setup::ROOT_MPROTECT]
                } else if leg.is_mirrored() && case.back_end().is_none() {
                    [&[Setup::DEFAULT][..], &Setup::NON_DEFAULT].concat()
                } else {
                    vec![Setup::DEFAULT]
                };
                if leg.is_mirrored()
                    && runtime != Runtime::Cuda
                    && !case.needs_svm()
                    && !case.locks_memory()
                {
                    setups.push(Setup::WITHOUT_SVM);
                }
                all.extend(setups.into_iter().map(|setup| Self { runtime, leg, setup }));
            }
        }
        all
    }

    /// Whether a run with this seed includes this combination of `case`.
    pub fn is_sampled(self, case: &Case, seed: u32) -> bool {
        let Self { runtime, leg, setup } = self;
        let mirrored: Vec<_> =
            case.legs(runtime).into_iter().filter(|leg| leg.is_mirrored()).collect();
        if case.locks_memory() || mirrored.is_empty() {
            return true;
        }
        // The name spreads the cases over the period, so that each run has some of every kind.
        let turn = (case.name.bytes().map(usize::from).sum::<usize>() + seed as usize) % PERIOD;
        let has_leg = |turn: usize| leg == mirrored[turn % mirrored.len()];
        let has_stack = |turn: usize| (runtime == Runtime::Rocm5) == turn.is_multiple_of(2);
        match (runtime, setup) {
            (Runtime::Cuda, Setup::DEFAULT) => true,
            // The random programs find the most bugs.
            (Runtime::Cuda, _) if case.name.starts_with("random_") => true,
            (Runtime::Cuda, Setup::ROOT) => turn.is_multiple_of(5) && has_leg(turn + 1),
            (Runtime::Cuda, _) => has_leg(turn) && setup.root == (turn / 2 % 2 == 1),
            // A HIP runtime takes ten times as long to start as a case takes to run.
            (_, Setup::DEFAULT) => {
                let stacks = [Runtime::Rocm5, Runtime::Rocm6];
                leg.is_mirrored()
                    || stacks.iter().any(|stack| case.legs(*stack).is_empty())
                    || (has_stack(turn) && leg == [Leg::NoAgent, Leg::Host][turn / 2 % 2])
            }
            (_, Setup::WITHOUT_SVM) => {
                has_stack(turn) && has_leg(turn / 2) && turn.is_multiple_of(3)
            }
            _ => has_stack(turn) && Setup::NON_DEFAULT.get(turn / 2 % 18) == Some(&setup),
        }
    }
}

impl fmt::Display for Combination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mprotect = if self.setup.mprotect { "_mprotect" } else { "" };
        let root = if self.setup.root { "_root" } else { "" };
        let svm = if self.setup.without_svm { "_no_svm" } else { "" };
        write!(f, "{}_{}{mprotect}{root}{svm}", self.runtime.name(), self.leg.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_combination_runs_within_one_period_of_seeds() {
        for case in Case::all() {
            for combination in Combination::all(&case) {
                let mut seeds = (77_000..).take(PERIOD);
                let runs = seeds.any(|seed| combination.is_sampled(&case, seed));
                assert!(runs, "{}::{combination} never runs", case.name);
            }
        }
    }

    #[test]
    fn every_seed_runs_each_mirrored_leg_and_one_with_mprotect() {
        let case = Case::named("host_write_between_launches_reaches_the_kernel");
        for seed in (0..).take(PERIOD) {
            let mut sample = Combination::all(&case);
            sample.retain(|it| it.leg.is_mirrored() && it.is_sampled(&case, seed));
            sample.retain(|it| it.runtime != Runtime::Rocm7);
            assert_eq!(sample.iter().filter(|it| it.setup == Setup::DEFAULT).count(), 5);
            let on_cuda = sample.iter().filter(|it| it.runtime == Runtime::Cuda);
            assert_eq!(on_cuda.filter(|it| it.setup.mprotect).count(), 1);
        }
    }
}
