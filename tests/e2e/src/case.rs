//! `tests/programs/cases.list`, whose first lines describe its format. The GPU script reads the
//! same file.

const LIST: &str = include_str!("../../programs/cases.list");

/// One way to run a case.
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
}

impl Case {
    fn lines() -> impl Iterator<Item = Self> {
        LIST.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
            let mut words = line.split_whitespace();
            Some(Self { name: words.next()?, words: words.collect() })
        })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        Self::lines().filter(|line| !line.name.starts_with('@'))
    }

    pub fn named(name: &str) -> Self {
        Self::lines().find(|line| line.name == name).expect("the name is in cases.list")
    }

    fn value(&self, key: &str) -> Option<&'static str> {
        self.words.iter().find_map(|word| word.strip_prefix(key)?.strip_prefix(':'))
    }

    pub fn legs(&self) -> Vec<Leg> {
        let mut legs = vec![Leg::NoAgent, Leg::Same, Leg::Rewrite, Leg::Host];
        if let Some(chosen) = self.value("legs") {
            legs.retain(|leg| chosen.split(',').any(|name| name == leg.name()));
        }
        legs
    }

    /// The C file that holds the case, if it is not in the `cases` program.
    pub fn program(&self) -> Option<&'static str> {
        self.value("program")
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
        let parse = |line: &Self| line.words.iter().filter_map(|w| Bound::parse(w)).collect();
        let mut bounds: Vec<Bound> = parse(&Self::named(&format!("@{}", leg.name())));
        if matches!(leg, Leg::Same | Leg::Rewrite) || self.legs() == [leg] {
            let own: Vec<Bound> = parse(self);
            bounds.retain(|bound| own.iter().all(|other| other.counter != bound.counter));
            bounds.extend(own);
        }
        bounds
    }
}
