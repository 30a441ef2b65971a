//! Decodes an agent's status block. The process can write anything there, so all of it is checked.

use std::mem::offset_of;

use serde::{Deserialize, Serialize};
use utpx_common::injection::Arrival;
use utpx_common::settings::{Addressing, Choice, Fallback, Faults, Mode};
use utpx_common::status::{Block as Layout, MAGIC, Status, VERSION};

const LEN: usize = size_of::<Layout>();

macro_rules! agent_status {
    ($($counter:ident),+) => {
        /// The settings and counters have the names and values that they have in a `--stats-file`.
        /// Recordings store it.
        #[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct AgentStatus {
            pub mode: String,
            pub addressing: String,
            pub fallback: String,
            pub back_end: Option<String>,
            pub injected: bool,
            /// Whether the program ran before the agent came.
            pub late: bool,
            /// False while an injection is unfinished.
            pub active: bool,
            /// Whether there are GPU libraries, all with their hooks at work.
            pub hooked: bool,
            /// Whether the agent itself ended the program.
            pub stopped: bool,
            $(pub $counter: u64,)+
        }

        fn counters(page: &[u8; LEN]) -> AgentStatus {
            let at = |offset| word(page, offset_of!(Layout, counters) + offset);
            AgentStatus { $($counter: at(offset_of!(Status, $counter)),)+ ..AgentStatus::default() }
        }
    };
}

// The counters of `Status`; a test checks that none is missing. They are listed again because a
// recording stores them in this order, so a new one goes last.
agent_status!(
    mirrored,
    mirrored_bytes,
    demoted,
    host,
    device,
    advised,
    native,
    refused,
    bytes_up,
    bytes_down,
    faults,
    rewritten
);

impl AgentStatus {
    /// `None` unless `page` is a valid status block.
    pub fn decode(page: &[u8; LEN]) -> Option<Self> {
        decode(page)
    }
}

fn decode(page: &[u8; LEN]) -> Option<AgentStatus> {
    fn name<C: Choice>(code: u32) -> Option<String> {
        Some(C::from_code(code)?.name().to_owned())
    }
    macro_rules! field {
        ($name:ident) => {
            word(page, offset_of!(Layout, $name)) as u32
        };
    }
    let flag = |value: u32| (value <= 1).then_some(value == 1);
    if word(page, offset_of!(Layout, magic)) != MAGIC || field!(version) != VERSION {
        return None;
    }
    let (arrival, active) = (Arrival::from_code(field!(arrival))?, flag(field!(active))?);
    let back_end = Faults::from_code(field!(back_end))?;
    Some(AgentStatus {
        mode: name::<Mode>(field!(mode))?,
        addressing: name::<Addressing>(field!(addressing))?,
        fallback: name::<Fallback>(field!(fallback))?,
        back_end: (back_end != Faults::Auto).then(|| back_end.name().to_owned()),
        injected: arrival != Arrival::Preloaded,
        late: arrival == Arrival::Late,
        active,
        hooked: flag(field!(hooked))? && active,
        stopped: flag(field!(stopped))?,
        ..counters(page)
    })
}

fn word(page: &[u8; LEN], offset: usize) -> u64 {
    u64::from_le_bytes(*page[offset..].first_chunk().expect("every field lies well inside"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page() -> [u8; LEN] {
        let mut page = [0; LEN];
        page[..12].copy_from_slice(&[&MAGIC.to_le_bytes()[..], &VERSION.to_le_bytes()].concat());
        page
    }

    #[test]
    fn every_counter_is_read_under_its_name() {
        let mut page = page();
        for (index, (name, _)) in Status::new().iter().enumerate() {
            page[offset_of!(Layout, counters) + 8 * index] = index as u8 + 1;
            assert_eq!(serde_json::to_value(decode(&page).unwrap()).unwrap()[name], index + 1);
        }
    }

    #[test]
    fn a_value_out_of_range_gives_no_status() {
        for field in (0..=offset_of!(Layout, stopped)).step_by(4) {
            let mut page = page();
            page[field] = 200;
            assert_eq!(decode(&page), None, "at {field}");
        }
    }
}
