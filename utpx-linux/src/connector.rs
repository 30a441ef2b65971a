//! The netlink process connector, which reports the exit status of any process.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recvfrom, send};

/// Both the index and the value of the connector's id for processes.
const PROCESSES: u32 = 1;
const LISTEN: u32 = 1;
const EVENT_EXIT: u32 = 0x8000_0000;

/// Offsets in a message, after netlink's header and the connector's.
const KIND: usize = 36;
const PID: usize = 56;
const STATUS: usize = 60;

pub struct ProcessConnector(OwnedFd);

impl ProcessConnector {
    /// It works only in the initial pid and network namespaces, and before Linux 6.6 it needs
    /// `CAP_NET_ADMIN`.
    pub fn open() -> nix::Result<Self> {
        if crate::procfs::own_pid_namespace().is_some() {
            return Err(Errno::EPERM);
        }
        let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the call takes only numbers. nix does not know this protocol.
        let fd = Errno::result(unsafe {
            libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_CONNECTOR)
        })?;
        // SAFETY: the call succeeded, so this is a new descriptor.
        let connector = Self(unsafe { OwnedFd::from_raw_fd(fd) });
        connector.keep_only_failures()?;
        bind(fd, &NetlinkAddr::new(0, PROCESSES))?;
        // Netlink's header, the connector's, and the request.
        let request = [40, libc::NLMSG_DONE as u32, 0, 0, PROCESSES, PROCESSES, 0, 0, 4, LISTEN];
        send(fd, request.map(u32::to_ne_bytes).as_flattened(), MsgFlags::empty())?;
        Ok(connector)
    }

    /// The pid and the status of each thread that has exited with a nonzero status since the last call.
    pub fn failures(&self) -> Vec<(u32, i32)> {
        let (mut failures, mut message) = (Vec::new(), [0; 128]);
        loop {
            match recvfrom::<NetlinkAddr>(self.0.as_raw_fd(), &mut message) {
                Ok((len, Some(sender))) if len >= STATUS + 4 && sender.pid() == 0 => {
                    let field = |at: usize| message.as_chunks().0[at / 4];
                    failures
                        .push((u32::from_ne_bytes(field(PID)), i32::from_ne_bytes(field(STATUS))));
                }
                Ok(_) | Err(Errno::ENOBUFS) => {}
                Err(_) => return failures,
            }
        }
    }

    /// Attaches a socket filter. Without it, forks and execs would fill the socket's buffer.
    fn keep_only_failures(&self) -> nix::Result<()> {
        let instruction = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
        let load =
            |at: usize| instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, at as u32, 0, 0);
        let (equals, finish) =
            (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::BPF_RET | libc::BPF_K);
        let mut filter = [
            load(KIND),
            // A filter loads its words big-endian.
            instruction(equals, EVENT_EXIT.swap_bytes(), 0, 3),
            load(STATUS),
            instruction(equals, 0, 1, 0),
            instruction(finish, u32::MAX, 0, 0),
            instruction(finish, 0, 0, 0),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        let (fd, len) = (self.0.as_raw_fd(), size_of_val(&program) as u32);
        // SAFETY: `program` and the instructions that it points to outlive the call, which copies them.
        let set = unsafe {
            libc::setsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_ATTACH_FILTER,
                (&raw const program).cast(),
                len,
            )
        };
        Errno::result(set).map(drop)
    }
}
