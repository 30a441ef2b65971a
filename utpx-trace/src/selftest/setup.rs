//! Whose GPU is tested, and what serves its managed memory.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use utpx_common::settings::{Addressing, Choice, Fallback, Faults, Mode};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Vendor {
    Amd,
    Nvidia,
}

impl Vendor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd => "AMD",
            Self::Nvidia => "NVIDIA",
        }
    }

    /// The setup without a mirror. NVIDIA's own managed memory migrates, so it is not what a
    /// mirror replaces, and it is never allocated.
    pub fn baseline(self) -> Setup {
        match self {
            Self::Amd => Setup::NoAgent,
            Self::Nvidia => Setup::Host,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    NoAgent,
    Host,
    Mirror(Addressing, Faults),
}

impl Setup {
    /// In the order in which the agent prefers them.
    pub const MIRRORS: [Self; 4] = [
        Self::Mirror(Addressing::Same, Faults::Userfaultfd),
        Self::Mirror(Addressing::Same, Faults::Mprotect),
        Self::Mirror(Addressing::Rewrite, Faults::Userfaultfd),
        Self::Mirror(Addressing::Rewrite, Faults::Mprotect),
    ];

    pub fn name(self) -> String {
        match self {
            Self::NoAgent => "no agent".into(),
            Self::Host => Mode::Host.name().into(),
            Self::Mirror(addressing, faults) => format!("{}/{}", addressing.name(), faults.name()),
        }
    }

    /// The agent's settings, or `None` if it is not loaded.
    pub fn variables(self) -> Option<Vec<(&'static str, &'static str)>> {
        fn set<C: Choice>(value: C) -> (&'static str, &'static str) {
            (C::VARIABLE, value.name())
        }

        let chosen = match self {
            Self::NoAgent => return None,
            Self::Host => vec![set(Mode::Host)],
            Self::Mirror(addressing, faults) => {
                // Where userfaultfd is denied, `auto` still mirrors, and says which it used.
                let faults = if faults == Faults::Userfaultfd { Faults::Auto } else { faults };
                vec![set(Mode::Mirror), set(addressing), set(faults)]
            }
        };
        Some([chosen, vec![set(Fallback::Host)]].concat())
    }
}

impl Serialize for Setup {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name())
    }
}
