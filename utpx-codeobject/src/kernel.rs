//! A kernel's argument layout, and the checks that make it safe to index a buffer with.

use std::fmt;

use crate::Error;
use crate::limits::{MAX_KERNARG_SIZE, within};

const POINTER_SIZE: usize = 8;

/// As parsed, its arguments lie within `kernarg_size`, in order and without overlap, and each
/// [`ArgumentKind::Pointer`] is eight bytes long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// Mangled, as the host program registers it.
    pub name: String,
    /// The ELF symbol of its descriptor: usually the name and `.kd`.
    pub symbol: String,
    /// The size of its argument buffer, hidden arguments included.
    pub kernarg_size: usize,
    pub arguments: Vec<Argument>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    /// HIP compilers seldom record one.
    pub name: Option<String>,
    pub offset: usize,
    pub size: usize,
    pub kind: ArgumentKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ArgumentKind {
    /// A pointer to global memory. With `read_only`, the compiler proved that the kernel does not
    /// write through it; that says nothing of pointers loaded through it.
    Pointer { read_only: bool },
    /// Opaque bytes: a number, or a struct or lambda that may hold pointers.
    ByValue,
    /// An offset into the workgroup's shared memory.
    DynamicSharedPointer,
    /// Filled in by the runtime, not by the caller. Holds the kind, such as `hidden_grid_dims`.
    Hidden(String),
    /// Any other kind, such as `image`.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RejectedKernel {
    pub name: String,
    pub error: Error,
}

impl Kernel {
    /// The arguments that a launch supplies, in the order of `kernelParams`.
    pub fn explicit_arguments(&self) -> impl Iterator<Item = &Argument> {
        self.arguments.iter().filter(|argument| !matches!(argument.kind, ArgumentKind::Hidden(_)))
    }

    pub(crate) fn checked(self) -> Result<Self, RejectedKernel> {
        match self.check_layout() {
            Ok(()) => Ok(self),
            Err(error) => Err(RejectedKernel { name: self.name, error }),
        }
    }

    fn check_layout(&self) -> Result<(), Error> {
        within(MAX_KERNARG_SIZE, "the size of a kernel's arguments", self.kernarg_size)?;
        let mut free_from = 0;
        for (index, Argument { offset, size, kind, .. }) in self.arguments.iter().enumerate() {
            let end = offset.saturating_add(*size);
            let fault = if *offset < free_from {
                "starts before the previous one ends"
            } else if end > self.kernarg_size {
                "ends outside the argument buffer"
            } else if matches!(kind, ArgumentKind::Pointer { .. }) && *size != POINTER_SIZE {
                "is a pointer, but not eight bytes long"
            } else {
                free_from = end;
                continue;
            };
            return Err(Error::corrupt("the argument layout", format!("argument {index} {fault}")));
        }
        Ok(())
    }
}

impl fmt::Display for ArgumentKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pointer { read_only: false } => "pointer",
            Self::Pointer { read_only: true } => "read-only pointer",
            Self::ByValue => "by value",
            Self::DynamicSharedPointer => "shared memory pointer",
            Self::Hidden(kind) | Self::Unknown(kind) => kind,
        })
    }
}
