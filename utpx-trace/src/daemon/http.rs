//! Serves `/metrics` and `/healthz`. A request only reads the last page that the daemon published,
//! so no client can hold the tracing up.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// When there are this many, the oldest is closed: slow clients cannot keep a quick one out.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_LEN: usize = 16 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A page that is older shows that the daemon is stuck.
const FRESH: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Board(Arc<Mutex<(Arc<str>, Instant)>>);

impl Board {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(("".into(), Instant::now()))))
    }

    pub fn publish(&self, page: String) {
        let mut posted = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Clients that are still reading an equal page then share it.
        let page = if *posted.0 == page { posted.0.clone() } else { page.into() };
        *posted = (page, Instant::now());
    }

    /// `None` if it is stale.
    fn page(&self) -> Option<Arc<str>> {
        let posted = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (posted.1.elapsed() < FRESH).then(|| posted.0.clone())
    }
}

pub async fn serve(listener: TcpListener, board: Board) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.pop_front().inspect(|oldest| oldest.abort());
        }
        open.push_back(tokio::spawn(timeout(TIME_LIMIT, answer(stream, board.clone()))));
        // Those that are ready are answered before more of them push them out.
        tokio::task::yield_now().await;
    }
}

async fn answer(mut stream: TcpStream, board: Board) -> io::Result<()> {
    let mut request = Vec::new();
    while !request.windows(3).any(|it| it == b"\n\r\n" || it.ends_with(b"\n\n")) {
        if request.len() > MAX_REQUEST_LEN || stream.read_buf(&mut request).await? == 0 {
            break;
        }
    }
    let request = String::from_utf8_lossy(&request);
    let mut words = request.split(' ');
    let (method, path) = (words.next(), words.next().and_then(|target| target.split('?').next()));
    let (status, body): (_, Arc<str>) = match (method, path, board.page()) {
        (Some("GET" | "HEAD"), Some("/metrics" | "/healthz"), None) => {
            ("503 Service Unavailable", "the tracer is stuck\n".into())
        }
        (Some("GET" | "HEAD"), Some("/metrics"), Some(page)) => ("200 OK", page),
        (Some("GET" | "HEAD"), Some("/healthz"), _) => ("200 OK", "ok\n".into()),
        (Some("GET" | "HEAD"), ..) => ("404 Not Found", "there are /metrics and /healthz\n".into()),
        _ => ("405 Method Not Allowed", "use GET\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(head.as_bytes()).await?;
    stream.write_all(if method == Some("HEAD") { &[] } else { body.as_bytes() }).await?;
    stream.shutdown().await
}
