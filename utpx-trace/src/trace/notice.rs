//! A message for the user during a trace.

pub struct Notice {
    pub text: String,
    /// Something that the user asked for failed, so the tracer's exit status must say so.
    pub is_failure: bool,
}

impl Notice {
    pub fn info(text: String) -> Self {
        Self { text, is_failure: false }
    }

    pub fn failure(text: String) -> Self {
        Self { text, is_failure: true }
    }
}
