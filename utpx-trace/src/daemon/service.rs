//! The daemon's service thread: it serves HTTP, takes signals and writes the state file, none of
//! which may make the tracing wait.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime;
use tokio::signal::unix::{SignalKind, signal};

use super::http::{self, Board};
use super::judge::Judge;
use super::state_file::StateFile;

const BETWEEN_SAVES: Duration = Duration::from_secs(1);
const BETWEEN_TRIES: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Reload,
    Stop,
}

pub struct Service {
    pub board: Board,
    pub address: SocketAddr,
    orders: UnixStream,
    keeper: Arc<Keeper>,
}

/// Writes the judge's memory down.
struct Keeper {
    judge: Arc<Judge>,
    /// `None` in a dry run.
    file: Mutex<Option<StateFile>>,
    has_failed: AtomicBool,
}

impl Service {
    pub fn start(address: SocketAddr, judge: Arc<Judge>, file: Option<StateFile>) -> Result<Self> {
        let listener = TcpListener::bind(address).map_err(|error| {
            anyhow::anyhow!("cannot listen on {address}: {error}; choose another --listen")
        })?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let (orders, senders) = UnixStream::pair()?;
        orders.set_nonblocking(true)?;
        senders.set_nonblocking(true)?;
        let (board, file) = (Board::new(), Mutex::new(file));
        let keeper = Arc::new(Keeper { judge, file, has_failed: AtomicBool::new(false) });

        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = runtime.enter();
        let signals = [
            (SignalKind::hangup(), Order::Reload),
            (SignalKind::terminate(), Order::Stop),
            (SignalKind::interrupt(), Order::Stop),
        ];
        for (kind, order) in signals {
            let (mut signal, mut sender) =
                (signal(kind).context("cannot catch signals")?, senders.try_clone()?);
            runtime.spawn(async move {
                while signal.recv().await.is_some() {
                    let _ = sender.write_all(&[order as u8]);
                }
            });
        }
        runtime.spawn(http::serve(tokio::net::TcpListener::from_std(listener)?, board.clone()));
        drop(entered);
        let kept = keeper.clone();
        thread::Builder::new()
            .name("utpx-service".into())
            .spawn(move || runtime.block_on(keep(kept)))?;
        Ok(Self { board, address, orders, keeper })
    }

    pub fn next_order(&mut self) -> io::Result<Option<Order>> {
        let mut order = [0];
        match self.orders.read(&mut order) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            read => Ok(Some(if read? == 1 && order[0] == Order::Reload as u8 {
                Order::Reload
            } else {
                Order::Stop
            })),
        }
    }

    pub fn is_state_saved(&self) -> bool {
        !self.keeper.has_failed.load(Ordering::Relaxed)
    }

    /// Writes the state for the last time.
    pub fn stop(self) -> Result<()> {
        self.keeper.save()
    }
}

/// It can be read when there is an order.
impl AsFd for Service {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.orders.as_fd()
    }
}

impl Keeper {
    fn save(&self) -> Result<()> {
        let file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(file) = file.as_ref() else { return Ok(()) };
        let mut books = self.judge.books();
        let again = || {
            self.has_failed
                .load(Ordering::Relaxed)
                .then(|| books.memory.records().cloned().collect())
        };
        let Some(records) = again().or_else(|| books.memory.take_changed()) else { return Ok(()) };
        drop(books);
        let written = file.write(records);
        self.has_failed.store(written.is_err(), Ordering::Relaxed);
        written
    }
}

async fn keep(keeper: Arc<Keeper>) {
    loop {
        tokio::time::sleep(BETWEEN_SAVES).await;
        let saving = keeper.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || saving.save()).await {
            keeper.judge.log.note(&format!("{error:#}; it is tried again"));
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }
}
