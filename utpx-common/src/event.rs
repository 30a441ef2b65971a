//! Layouts that the probes and the tracer exchange.
