//! A loopback proxy between a client and the API server that injects faults.

use std::future::pending;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Json, Response};
use dovetail::sandbox::rest::RestClient;
use futures::{StreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::broadcast;

use crate::harness::Sandbox;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApiFault {
    /// Rejects every request and closes every watch, as during an API server restart.
    Outage,
    Throttling,
    /// Writes take effect, but the response is 504 Gateway Timeout.
    LostReplies,
    /// Every watch receives 410 Gone, which forces a relist.
    ExpiredWatches,
    /// Every open watch hangs permanently, as does each one opened during the fault. Other requests are forwarded.
    DroppedWatches,
    /// Like `DroppedWatches`, but every request hangs.
    DroppedConnections,
    /// Every watch expires, and each list of pods hangs after its first byte without closing the connection.
    TruncatedLists,
    /// List requests for leases never get a response.
    HangingLeaseLists,
    /// The events of Node watches are delayed until the fault ends.
    LaggingNodeWatch,
}

pub struct FaultProxy {
    upstream: kube::Client,
    fault: Mutex<(ApiFault, Instant)>,
    /// `Some` closes the open watches after sending these final bytes; `None` makes them hang.
    disconnect: broadcast::Sender<Option<String>>,
}

impl FaultProxy {
    /// Returns the proxy and a kubeconfig that points to it. Requests are forwarded with the credentials of
    /// `kubeconfig`.
    pub fn start(s: &Sandbox, kubeconfig: &Path) -> (Arc<Self>, PathBuf) {
        let upstream = s.block_on(RestClient::from_kubeconfig(kubeconfig)).unwrap().0;
        let fault = Mutex::new((ApiFault::Outage, Instant::now()));
        let proxy = Arc::new(Self { upstream, fault, disconnect: broadcast::channel(1).0 });
        let server = s.block_on(async {
            let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let server = format!("http://{}", socket.local_addr().unwrap());
            tokio::spawn(
                axum::serve(socket, axum::Router::new().fallback(forward_request).with_state(proxy.clone()))
                    .into_future(),
            );
            server
        });
        let config = json!({"current-context": "relay", "clusters": [{"name": "relay", "cluster": {"server": server}}],
            "contexts": [{"name": "relay", "context": {"cluster": "relay"}}]});
        let file = s.dir().join(format!("kubeconfig-relay-{}", server.rsplit(':').next().unwrap()));
        std::fs::write(&file, config.to_string()).unwrap();
        (proxy, file)
    }

    pub fn inject_fault(&self, fault: ApiFault, duration: Duration) {
        *self.fault.lock().unwrap() = (fault, Instant::now() + duration);
        let last_bytes = match fault {
            ApiFault::Outage => Some(String::new()),
            ApiFault::ExpiredWatches | ApiFault::TruncatedLists => {
                Some(format!("{}\n", json!({"type": "ERROR", "object": build_status(StatusCode::GONE)})))
            }
            ApiFault::DroppedWatches | ApiFault::DroppedConnections => None,
            _ => return,
        };
        self.disconnect.send(last_bytes).ok();
    }

    fn get_active_fault(&self) -> Option<ApiFault> {
        let (fault, deadline) = *self.fault.lock().unwrap();
        (Instant::now() < deadline).then_some(fault)
    }
}

fn build_status(code: StatusCode) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code.as_u16(), "message": "the relay says no"})
}

async fn forward_request(State(proxy): State<Arc<FaultProxy>>, request: Request) -> Response {
    let failure = |code| (code, Json(build_status(code))).into_response();
    let (fault, disconnect) = (proxy.get_active_fault(), proxy.disconnect.subscribe());
    let (mut head, body) = request.into_parts();
    let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
    let (is_read, path) = (head.method == http::Method::GET, head.uri.path().to_owned());
    match fault {
        Some(ApiFault::Outage) => return failure(StatusCode::SERVICE_UNAVAILABLE),
        Some(ApiFault::Throttling) if fastrand::bool() => return failure(StatusCode::TOO_MANY_REQUESTS),
        Some(ApiFault::DroppedConnections) => return pending().await,
        Some(ApiFault::DroppedWatches) if is_watch => return pending().await,
        Some(ApiFault::HangingLeaseLists) if is_read && path.ends_with("/leases") => return pending().await,
        _ => {}
    }
    head.headers.remove(http::header::HOST);
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else { return failure(StatusCode::BAD_REQUEST) };
    let response = match proxy.upstream.send(Request::from_parts(head, body.to_vec().into())).await {
        Ok(response) if is_read || fault != Some(ApiFault::LostReplies) => response.map(Body::new),
        _ => return failure(StatusCode::GATEWAY_TIMEOUT),
    };
    if is_watch {
        response.map(|body| forward_watch(proxy, body, disconnect, path == "/api/v1/nodes"))
    } else if fault == Some(ApiFault::TruncatedLists) && path == "/api/v1/pods" {
        let first_byte = stream::iter([Ok::<_, axum::Error>(Bytes::from("{"))]);
        Body::from_stream(first_byte.chain(stream::pending())).into_response()
    } else {
        response
    }
}

fn forward_watch(
    proxy: Arc<FaultProxy>,
    body: Body,
    disconnect: broadcast::Receiver<Option<String>>,
    is_node_watch: bool,
) -> Body {
    let chunks = stream::unfold(Some((proxy, body.into_data_stream(), disconnect)), move |state| async move {
        let (proxy, mut chunks, mut disconnect) = state?;
        let chunk = tokio::select! {
            biased;
            last_bytes = disconnect.recv() => match last_bytes.ok().flatten() {
                Some(last_bytes) => return Some((Ok(last_bytes.into()), None)),
                None => pending().await,
            },
            chunk = chunks.next() => chunk?,
        };
        while is_node_watch && proxy.get_active_fault() == Some(ApiFault::LaggingNodeWatch) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Some((chunk, Some((proxy, chunks, disconnect))))
    });
    Body::from_stream(chunks)
}
