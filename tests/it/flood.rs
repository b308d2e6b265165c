//! One user floods the test's own daemon, and another must still be answered.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use serde_json::json;

use crate::faults::SetOnDrop;
use crate::support::*;

pub const BOB: u32 = 61_002;
/// The connections that one user may have open.
const MAX_CONNECTIONS: usize = 64;

/// Runs a command as bob, from a copy of the program that he can reach.
pub fn as_bob(node: &Node, arguments: &[&str]) -> Ran {
    if !node.path("sgpu").exists() {
        succeed(Command::new("install").arg(&*SGPU).arg(node.path("sgpu")));
    }
    let mut command = Command::new(node.path("sgpu"));
    command.args(arguments).env_clear().env("SGPU_CONFIG", node.path("sgpu.toml"));
    run(command.uid(BOB).gid(BOB).current_dir("/"))
}

/// Sends all of a request but its last byte, which is `}`.
fn begin_request(node: &Node, route: &str) -> UnixStream {
    let mut socket = UnixStream::connect(node.path("socket")).unwrap();
    // The daemon may have closed the connection already.
    let _ = write!(socket, "POST {route} HTTP/1.1\r\nContent-Length: 2\r\n\r\n{{");
    socket
}

/// Gives the response, which is empty if the connection was refused.
fn finish_request(mut socket: UnixStream) -> String {
    let mut response = String::new();
    let _ = socket.write_all(b"}");
    let _ = socket.read_to_string(&mut response);
    response
}

fn pool_threads(node: &Node) -> usize {
    let socket = UnixStream::connect(node.path("socket")).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let _context = runtime.enter();
    socket.set_nonblocking(true).unwrap();
    let daemon = tokio::net::UnixStream::from_std(socket).unwrap().peer_cred().unwrap();
    let threads = fs::read_dir(format!("/proc/{}/task", daemon.pid().unwrap())).unwrap();
    let names =
        threads.flatten().filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|name| name.starts_with("tokio")).count()
}

#[test]
fn requests_that_wait_for_a_hung_engine_leave_another_user_the_live_view() {
    const CLIENTS: usize = 60;
    let node = Node::new("gpu 0 util=50", "private_data = false");
    let _hung_engine = UnixListener::bind(node.path("docker.sock")).unwrap();
    let _daemon = node.start();
    let is_over = AtomicBool::new(false);
    let answered = AtomicUsize::new(0);
    std::thread::scope(|threads| {
        let _stop = SetOnDrop(&is_over);
        for _ in 0..CLIENTS {
            threads.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let response = finish_request(begin_request(&node, "/v1/containers"));
                    if response.starts_with("HTTP/1.1 200") {
                        answered.fetch_add(1, Ordering::Relaxed);
                    }
                }
            });
        }
        wait_until("the flood", || answered.load(Ordering::Relaxed) >= CLIENTS);
        // The pool has 24, and keeps a thread for ten seconds after its last use.
        let taken = pool_threads(&node);
        assert!((1..=12).contains(&taken), "one user has taken {taken} threads");
        wait_until("bob's live view", || {
            let ran = as_bob(&node, &["gpus", "--json"]);
            ran.code == Some(0) && whole(&ran.json()["gpus"][0]["utilization_percent"]) == json!(50)
        });
    });
}

#[test]
fn a_user_who_stalls_keeps_only_a_share_of_the_connections() {
    let node = Node::new("gpu 0 util=50", "");
    let _daemon = node.start();
    as_bob(&node, &["history"]).ok();
    let stalled: Vec<UnixStream> =
        (0..3 * MAX_CONNECTIONS).map(|_| begin_request(&node, "/v1/runs")).collect();
    // Connections are accepted in order, so this answer also shows that all those were.
    as_bob(&node, &["history"]).ok();
    let responses = stalled.into_iter().map(finish_request);
    let kept = responses.filter(|response| !response.is_empty()).count();
    assert!((1..=MAX_CONNECTIONS).contains(&kept), "the daemon kept {kept} connections");
}
