//! Decodes the status block that an agent shares with the tracer. The process can write anything
//! there, so every field is validated.

use std::mem::offset_of;

use utpx_common::injection::Arrival;
use utpx_common::settings::{Addressing, Choice, Fallback, Faults, Mode};
use utpx_common::status::{Block as Layout, MAGIC, Status, VERSION};

use crate::recorded::AgentStatus;

const LEN: usize = size_of::<Layout>();

impl AgentStatus {
    /// `None` unless `page` is a valid status block.
    pub fn decode(page: &[u8; LEN]) -> Option<Self> {
        macro_rules! field {
            ($name:ident) => {
                read_u64(page, offset_of!(Layout, $name)) as u32
            };
        }
        let counter = |offset| read_u64(page, offset_of!(Layout, counters) + offset);
        let flag = |value: u32| (value <= 1).then_some(value == 1);
        if read_u64(page, offset_of!(Layout, magic)) != MAGIC || field!(version) != VERSION {
            return None;
        }
        let (arrival, active) = (Arrival::from_code(field!(arrival))?, flag(field!(active))?);
        let back_end = Faults::from_code(field!(back_end))?;
        Some(Self {
            mode: name::<Mode>(field!(mode))?,
            addressing: name::<Addressing>(field!(addressing))?,
            fallback: name::<Fallback>(field!(fallback))?,
            back_end: (back_end != Faults::Auto).then(|| back_end.name().to_owned()),
            injected: arrival != Arrival::Preloaded,
            late: arrival == Arrival::Late,
            active,
            hooked: flag(field!(hooked))? && active,
            stopped: flag(field!(stopped))?,
            mirrored: counter(offset_of!(Status, mirrored)),
            mirrored_bytes: counter(offset_of!(Status, mirrored_bytes)),
            demoted: counter(offset_of!(Status, demoted)),
            host: counter(offset_of!(Status, host)),
            device: counter(offset_of!(Status, device)),
            advised: counter(offset_of!(Status, advised)),
            native: counter(offset_of!(Status, native)),
            refused: counter(offset_of!(Status, refused)),
            bytes_up: counter(offset_of!(Status, bytes_up)),
            bytes_down: counter(offset_of!(Status, bytes_down)),
            faults: counter(offset_of!(Status, faults)),
            rewritten: counter(offset_of!(Status, rewritten)),
        })
    }
}

fn name<C: Choice>(code: u32) -> Option<String> {
    Some(C::from_code(code)?.name().to_owned())
}

fn read_u64(page: &[u8; LEN], offset: usize) -> u64 {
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
            assert_eq!(
                serde_json::to_value(AgentStatus::decode(&page).unwrap()).unwrap()[name],
                index + 1
            );
        }
    }

    #[test]
    fn a_value_out_of_range_gives_no_status() {
        for field in (0..=offset_of!(Layout, stopped)).step_by(4) {
            let mut page = page();
            page[field] = 200;
            assert_eq!(AgentStatus::decode(&page), None, "at {field}");
        }
    }
}
