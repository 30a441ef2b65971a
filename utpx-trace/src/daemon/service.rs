//! The service thread: it serves HTTP, receives signals and saves the state file, so that none of
//! these can block the session.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::http::{self, LatestPage};
use super::log::Log;
use super::saver::StateSaver;

const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// What a signal asks of the daemon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Reload,
    Stop,
}

pub struct Service {
    page: LatestPage,
    address: SocketAddr,
    /// Carries one byte for each [`Command`].
    commands: UnixStream,
}

impl Service {
    pub fn start(address: SocketAddr, saver: Arc<StateSaver>, log: Arc<Log>) -> Result<Self> {
        let listener = TcpListener::bind(address).map_err(|error| {
            anyhow!("cannot listen on {address}: {error}; choose another --listen")
        })?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (commands, sender) = UnixStream::pair()?;
        commands.set_nonblocking(true)?;
        sender.set_nonblocking(true)?;

        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = runtime.enter();
        let signals = [
            (SignalKind::hangup(), Command::Reload),
            (SignalKind::terminate(), Command::Stop),
            (SignalKind::interrupt(), Command::Stop),
        ];
        for (kind, command) in signals {
            let mut signal = signal(kind).context("cannot catch signals")?;
            let mut sender = sender.try_clone()?;
            runtime.spawn(async move {
                while signal.recv().await.is_some() {
                    let _ = sender.write_all(&[command as u8]);
                }
            });
        }
        let (listener, page) = (tokio::net::TcpListener::from_std(listener)?, LatestPage::new());
        runtime.spawn(http::serve(listener, page.clone(), http::TIME_LIMIT));
        drop(entered);
        thread::Builder::new()
            .name("utpx-service".into())
            .spawn(move || runtime.block_on(save_periodically(saver, log)))?;
        Ok(Self { page, address, commands })
    }

    /// The address that was bound, with the port that the kernel chose for port 0.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Replaces what `/metrics` returns.
    pub fn publish(&self, page: String) {
        self.page.publish(page);
    }

    /// Never blocks. If the service thread has ended, the command is to stop.
    pub fn next_command(&mut self) -> io::Result<Option<Command>> {
        let mut byte = [0];
        match self.commands.read(&mut byte) {
            Ok(1) if byte[0] == Command::Reload as u8 => Ok(Some(Command::Reload)),
            Ok(_) => Ok(Some(Command::Stop)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}

/// Polls as readable while a command is pending.
impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.commands.as_fd()
    }
}

async fn save_periodically(saver: Arc<StateSaver>, log: Arc<Log>) {
    loop {
        tokio::time::sleep(SAVE_INTERVAL).await;
        let saver = saver.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || saver.save()).await {
            log.note(&format!("{error:#}; it is tried again"));
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}
