//! The Kunlun XPU runtime's rows of the table. The tracer probes them; the agent has nothing to do
//! there. They have run only against a stand-in for `libxpurt.so`.

use super::Direction::Kind as ByKind;
use super::Memory::Device;
use super::Op::*;
use super::rows::*;
use super::{Function, Kind, Observation as Seen};

pub(super) const FUNCTIONS: &[Function] = table! {
    "xpu_malloc" => Alloc { memory: Device, out: 0, size: 1 };
    "xpu_free" => Free { pointer: 0, host: false };
    "xpu_memcpy" => copy(ByKind(3), None);
    "xpu_launch_async" => Observed(Seen::Launch);
    "xpu_wait" => Observed(Seen::Handle(Kind::Wait));
    "xpu_set_device" => Observed(Seen::SetDevice);
    "xpu_current_device" => Observed(Seen::GetDevice);
    "xpu_stream_create" => Observed(Seen::NewHandle(Kind::Stream));
    "xpu_stream_destroy" => StreamDestroy;
};
