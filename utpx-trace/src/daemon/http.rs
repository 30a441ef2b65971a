//! Serves `/metrics` and `/healthz`.
//!
//! A request only reads the last page that the daemon published, so no client can block the session.
//! Each connection serves one request, and their number, lifetime and request size are bounded.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

/// At this many, a new connection closes the oldest, so that slow clients cannot lock others out.
const MAX_CONNECTIONS: usize = 16;
const MAX_HEADER_BYTES: usize = 16 << 10;
/// For a whole connection: reading the request and writing the response.
pub const TIME_LIMIT: Duration = Duration::from_secs(30);
/// An older page means that the session is stuck.
const MAX_PAGE_AGE: Duration = Duration::from_secs(30);

/// The last page of metrics and the time at which it was published. Clones share it.
#[derive(Clone)]
pub struct LatestPage(Arc<Mutex<(Bytes, Instant)>>);

impl LatestPage {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new((Bytes::new(), Instant::now()))))
    }

    pub fn publish(&self, page: String) {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Keeping an equal page lets the clients that are still reading it share one buffer.
        let page = if latest.0 == page { latest.0.clone() } else { page.into() };
        *latest = (page, Instant::now());
    }

    /// `None` if the page is stale.
    fn get(&self, now: Instant) -> Option<Bytes> {
        let (page, published) = &*self.0.lock().unwrap_or_else(PoisonError::into_inner);
        (now - *published < MAX_PAGE_AGE).then(|| page.clone())
    }
}

pub async fn serve(listener: TcpListener, page: LatestPage, time_limit: Duration) {
    let mut http = http1::Builder::new();
    http.keep_alive(false).max_header_size(MAX_HEADER_BYTES).max_buf_size(MAX_HEADER_BYTES);
    // A client such as `nc` closes its side of the connection before it reads the response.
    http.half_close(true).title_case_headers(true).auto_date_header(false);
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
        let page = page.clone();
        let service = service_fn(move |request| {
            ready(Ok::<_, Infallible>(respond(&request, page.get(Instant::now()))))
        });
        let connection = http.serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(time_limit, connection)));
        // Requests that have arrived are answered before a burst of connections can evict them.
        tokio::task::yield_now().await;
    }
}

fn respond<B>(request: &Request<B>, page: Option<Bytes>) -> Response<Full<Bytes>> {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let (status, body) = match (request.uri().path(), page) {
        _ if !is_read => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
        ("/metrics", Some(page)) => (StatusCode::OK, page),
        ("/healthz", Some(_)) => (StatusCode::OK, "ok\n".into()),
        ("/metrics" | "/healthz", None) => {
            (StatusCode::SERVICE_UNAVAILABLE, "the tracer is stuck\n".into())
        }
        _ => (StatusCode::NOT_FOUND, "there are /metrics and /healthz\n".into()),
    };
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
    response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Shutdown, SocketAddr, TcpStream};

    use super::*;

    /// Serves the page on a loopback port, until the test process ends.
    fn start(text: &str, time_limit: Duration) -> SocketAddr {
        let page = LatestPage::new();
        page.publish(text.into());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        std::thread::spawn(move || runtime.block_on(serve(listener, page, time_limit)));
        address
    }

    fn send(address: SocketAddr, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TIME_LIMIT / 2)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    /// All that arrives until the server closes the connection.
    fn response(mut stream: TcpStream) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = stream.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn each_route_answers_once_and_closes_the_connection() {
        let address = start("utpx_sampling 0\n", TIME_LIMIT);
        for (request, status, ending) in [
            ("GET /metrics?a=b", 200, "\r\n\r\nutpx_sampling 0\n"),
            ("HEAD /metrics", 200, "Content-Length: 16\r\n\r\n"),
            ("GET /healthz", 200, "\r\n\r\nok\n"),
            ("GET /", 404, "there are /metrics and /healthz\n"),
            ("POST /metrics", 405, "use GET\n"),
        ] {
            let text = response(send(address, &format!("{request} HTTP/1.1\r\n\r\n")));
            assert!(text.starts_with(&format!("HTTP/1.1 {status} ")), "{request}: {text}");
            assert!(
                text.contains("\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n")
            );
            assert!(text.ends_with(ending), "{request}: {text}");
        }
    }

    #[test]
    fn a_client_may_use_bare_newlines_and_close_its_side_first() {
        let stream = send(start("", TIME_LIMIT), "GET /healthz HTTP/1.0\n\n");
        stream.shutdown(Shutdown::Write).unwrap();
        assert!(response(stream).ends_with("\r\n\r\nok\n"));
    }

    #[test]
    fn oversized_headers_are_refused() {
        let request = format!("GET /metrics HTTP/1.1\r\nA: {}", "a".repeat(MAX_HEADER_BYTES));
        assert!(response(send(start("", TIME_LIMIT), &request)).starts_with("HTTP/1.1 431 "));
    }

    #[test]
    fn a_slow_client_is_closed_by_the_time_limit_or_by_newer_connections() {
        let slow = |address| send(address, "GET /metrics HT");
        assert_eq!(response(slow(start("", Duration::from_millis(50)))), "");

        let address = start("", TIME_LIMIT);
        let mut streams = Vec::from_iter((0..MAX_CONNECTIONS).map(|_| slow(address)));
        assert!(response(send(address, "GET /healthz HTTP/1.0\r\n\r\n")).ends_with("ok\n"));
        assert_eq!(response(streams.remove(0)), "");
        streams[0].write_all(b"TP/1.1\r\n\r\n").unwrap();
        assert!(response(streams.remove(0)).starts_with("HTTP/1.1 200 "));
    }

    #[test]
    fn a_stale_page_makes_both_routes_unavailable() {
        let page = LatestPage::new();
        for path in ["/metrics", "/healthz"] {
            let request = Request::get(path).body(()).unwrap();
            let status = |age| respond(&request, page.get(Instant::now() + age)).status().as_u16();
            assert_eq!([Duration::ZERO, MAX_PAGE_AGE].map(status), [200, 503]);
        }
    }
}
