//! `tests/programs/cases.list`, whose first lines describe its format, and HIP's own list. The GPU
//! script reads the first too.

use rocm::Stack;

const LIST: &str = include_str!("../../programs/cases.list");
const HIP_LIST: &str = include_str!("../../programs/hip/cases.list");

/// The GPU library that a case runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Cuda,
    Rocm5,
    Rocm6,
    Rocm7,
}

impl Runtime {
    /// The runtimes that this run tests.
    pub fn tested() -> impl Iterator<Item = Self> {
        [Self::Cuda].into_iter().chain(Stack::tested().map(Self::from))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Rocm5 => "rocm5",
            Self::Rocm6 => "rocm6",
            Self::Rocm7 => "rocm7",
        }
    }

    /// In a list of cases, `rocm6` means ROCm 6 and later.
    fn is_meant_by(self, name: &str) -> bool {
        name == self.name() || (self == Self::Rocm7 && name == Self::Rocm6.name())
    }
}

impl From<Stack> for Runtime {
    fn from(stack: Stack) -> Self {
        match stack {
            Stack::Rocm5 => Self::Rocm5,
            Stack::Rocm6 => Self::Rocm6,
            Stack::Rocm7 => Self::Rocm7,
        }
    }
}

/// Whether a case runs under the agent, and with which addressing or mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    NoAgent,
    Same,
    Rewrite,
    Host,
}

impl Leg {
    pub fn name(self) -> &'static str {
        match self {
            Self::NoAgent => "no_agent",
            Self::Same => "same",
            Self::Rewrite => "rewrite",
            Self::Host => "host",
        }
    }

    pub fn is_mirrored(self) -> bool {
        matches!(self, Self::Same | Self::Rewrite)
    }

    /// The agent's variable that selects this leg, and its value.
    pub fn setting(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::NoAgent => None,
            Self::Same | Self::Rewrite => Some(("UTPX_ADDRESSING", self.name())),
            Self::Host => Some(("UTPX_MODE", "HOST")),
        }
    }
}

/// A condition on a counter, such as `demoted>=1`.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub text: &'static str,
    pub counter: &'static str,
    relation: &'static str,
    limit: u64,
}

impl Bound {
    fn parse(text: &'static str) -> Option<Self> {
        let relation = ["<=", ">=", "=="].into_iter().find(|relation| text.contains(relation))?;
        let (counter, limit) = text.split_once(relation)?;
        let limit = limit.parse().unwrap_or_else(|_| panic!("cases.list: bad bound {text}"));
        Some(Self { text, counter, relation, limit })
    }

    pub fn needs_simulator(self) -> bool {
        self.counter.starts_with("link_")
            || matches!(self.counter, "managed_allocations" | "illegal_accesses" | "evictions")
    }

    pub fn holds_for(self, value: u64) -> bool {
        match self.relation {
            "<=" => value <= self.limit,
            ">=" => value >= self.limit,
            _ => value == self.limit,
        }
    }
}

pub struct Case {
    pub name: &'static str,
    words: Vec<&'static str>,
    only_hip: bool,
}

impl Case {
    fn lines() -> impl Iterator<Item = Self> {
        [(LIST, false), (HIP_LIST, true)].into_iter().flat_map(|(list, only_hip)| {
            list.lines().filter(|line| !line.starts_with('#')).filter_map(move |line| {
                let mut words = line.split_whitespace();
                Some(Self { name: words.next()?, words: words.collect(), only_hip })
            })
        })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Self::lines().filter(|line| !line.name.starts_with('@'))
    }

    pub fn named(name: &str) -> Self {
        Self::lines().find(|line| line.name == name).expect("the name is in cases.list")
    }

    /// With the words that are for `runtime` alone in force.
    pub fn on(mut self, runtime: Runtime) -> Self {
        for word in &mut self.words {
            let own = word.split_once(':').filter(|(prefix, _)| runtime.is_meant_by(prefix));
            *word = own.map_or(*word, |(_, rest)| rest);
        }
        self
    }

    fn value(&self, key: &str) -> Option<&'static str> {
        self.words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix(':'))
    }

    /// Whether the list under `key` has a name that `is_wanted`. One that is not there has all.
    fn allows(&self, key: &str, is_wanted: impl Fn(&str) -> bool) -> bool {
        self.value(key).is_none_or(|chosen| chosen.split(',').any(is_wanted))
    }

    /// The words that are for `leg` alone, without their prefix.
    fn words_for(&self, leg: Leg) -> impl Iterator<Item = &'static str> {
        self.words.iter().filter_map(move |word| word.strip_prefix(leg.name())?.strip_prefix(':'))
    }

    /// Whether the case has this word, for every leg or for `leg`.
    pub fn has(&self, word: &str, leg: Leg) -> bool {
        self.words.contains(&word) || self.words_for(leg).any(|found| found == word)
    }

    /// Whether the case is compiled for `runtime`, even if it is not run there.
    pub fn is_written_for(&self, runtime: Runtime) -> bool {
        let only_cuda = self.words.contains(&"only:driver")
            || self.program().is_some_and(|file| file.ends_with(".c"))
            || self.value("on") == Some("cuda");
        if runtime == Runtime::Cuda { !self.only_hip } else { !only_cuda }
    }

    /// Whether it is in that runtime's program. Older headers cannot build a case for ROCm 7 alone.
    pub fn is_built_for(&self, runtime: Runtime) -> bool {
        let needs_rocm7 = self.value("on") == Some(Runtime::Rocm7.name());
        self.is_written_for(runtime) && (runtime == Runtime::Rocm7 || !needs_rocm7)
    }

    /// Empty if the case does not run on `runtime`.
    pub fn legs(&self, runtime: Runtime) -> Vec<Leg> {
        if !self.is_written_for(runtime) || !self.allows("on", |name| runtime.is_meant_by(name)) {
            return Vec::new();
        }
        let mut legs = vec![Leg::NoAgent, Leg::Same, Leg::Rewrite, Leg::Host];
        legs.retain(|leg| self.allows("legs", |name| name == leg.name()));
        legs.retain(|leg| *leg != Leg::Same || runtime != Runtime::Rocm5);
        if let Some(left_out) = self.value("not_on_hip").filter(|_| runtime != Runtime::Cuda) {
            legs.retain(|leg| left_out.split(',').all(|name| name != leg.name()));
        }
        legs
    }

    pub fn needs_simulator(&self) -> bool {
        self.words.contains(&"only:simulator")
    }

    /// The modules and libraries that the case loads from the directory that it starts in.
    pub fn companions(&self) -> impl Iterator<Item = &'static str> {
        self.value("loads").into_iter().flat_map(|names| names.split(','))
    }

    /// The file that holds the case, if it is not in the `cases` program.
    pub fn program(&self) -> Option<&'static str> {
        self.value("program")
    }

    /// The back end that the agent must choose by itself.
    pub fn back_end(&self) -> Option<&'static str> {
        self.value("back_end")
    }

    /// Text that one of the agent's warnings must have.
    pub fn warning(&self) -> Option<&'static str> {
        self.value("says")
    }

    pub fn needs_svm(&self) -> bool {
        self.words.contains(&"needs_svm")
    }

    pub fn locks_memory(&self) -> bool {
        self.words.contains(&"locks_memory")
    }

    /// The signal that the case must die of.
    pub fn signal(&self) -> Option<i32> {
        self.value("signal").map(|number| number.parse().expect("cases.list: bad signal"))
    }

    pub fn environment(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.words.iter().filter_map(|word| word.strip_prefix("env:")?.split_once('='))
    }

    /// The leg's bounds, less those that the case replaces with its own.
    pub fn bounds(&self, leg: Leg) -> Vec<Bound> {
        let general = |line: &Self| -> Vec<Bound> {
            line.words.iter().filter(|w| !w.contains(':')).filter_map(|w| Bound::parse(w)).collect()
        };
        let mut bounds = general(&Self::named(&format!("@{}", leg.name())));
        let mut replace = |own: Vec<Bound>| {
            bounds.retain(|bound| own.iter().all(|other| other.counter != bound.counter));
            bounds.extend(own);
        };
        if leg.is_mirrored() || self.value("legs") == Some(leg.name()) {
            replace(general(self));
        }
        replace(self.words_for(leg).filter_map(Bound::parse).collect());
        bounds
    }
}
