//! The Kunlun XPU runtime's rows of the table. The tracer probes them; the agent does not hook
//! them. They have been tested only against a mock of `libxpurt.so`.

use super::Direction::Kind as ByKind;
use super::Memory::Device;
use super::Op::*;
use super::rows::*;
use super::{Function, Kind, Observation};

pub(super) const FUNCTIONS: &[Function] = table! {
    "xpu_malloc" => alloc(Device);
    "xpu_free" => Free { pointer: 0, host: false };
    "xpu_memcpy" => copy(ByKind(3), None);
    "xpu_launch_async" => Observed(Observation::Launch { kernel: 0 });
    "xpu_wait" => handle(Kind::Wait);
    "xpu_set_device" => Observed(Observation::SetDevice { device: 0 });
    "xpu_current_device" => Observed(Observation::GetDevice { out: 0 });
    "xpu_stream_create" => new_handle(Kind::Stream);
    "xpu_stream_destroy" => StreamDestroy { stream: 0 };
};
