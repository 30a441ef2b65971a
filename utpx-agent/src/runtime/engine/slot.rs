//! Whether a library's managed memory is mirrored: not yet, yes, or never again.

use std::sync::OnceLock;

use utpx_mirror::Reason;

use super::MirrorEngine;
use crate::runtime::ffi::Code;

pub struct EngineSlot {
    /// Set at the first allocation that could be mirrored: `None` if a start-up check failed.
    started: OnceLock<Option<&'static MirrorEngine>>,
    /// Why nothing more is mirrored, once the program has done something that a mirror cannot serve.
    disabled: OnceLock<Reason>,
}

impl EngineSlot {
    pub fn new(disabled: Option<Reason>) -> EngineSlot {
        let disabled = disabled.map_or_else(OnceLock::new, OnceLock::from);
        EngineSlot { started: OnceLock::new(), disabled }
    }

    pub fn get(&self) -> Option<&'static MirrorEngine> {
        self.started.get().copied().flatten()
    }

    /// The engine, while there are mirrors that GPU work must be checked against.
    pub fn active(&self) -> Option<&'static MirrorEngine> {
        self.get().filter(|engine| engine.is_active())
    }

    pub fn has_tried_to_start(&self) -> bool {
        self.started.get().is_some()
    }

    pub fn get_or_start(
        &self,
        start: impl FnOnce() -> Option<&'static MirrorEngine>,
    ) -> Option<&'static MirrorEngine> {
        *self.started.get_or_init(start)
    }

    pub fn why_disabled(&self) -> Option<Reason> {
        self.disabled.get().copied()
    }

    /// Demotes every mirror, and allows no more. The first reason is the one that is kept.
    pub fn disable(&self, reason: impl FnOnce() -> Reason) -> Result<(), Code> {
        let reason = *self.disabled.get_or_init(reason);
        self.get().map_or(Ok(()), |engine| engine.retire(reason))
    }
}
