//! The collector's protocol, spoken from outside.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::{digest, hmac};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

pub fn claim(route: &str, body: &[u8]) -> String {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    let digest = BASE64_STANDARD.encode(digest::digest(&digest::SHA256, body));
    json!({"route": route, "digest": digest, "time": time, "nonce": fastrand::u128(..).to_string()})
        .to_string()
}

pub fn keyed(key: &str, claim: &str) -> String {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()), claim.as_bytes());
    format!("Key {} {}", BASE64_STANDARD.encode(claim), BASE64_STANDARD.encode(tag))
}

pub fn request(route: &str, credential: &str, length: usize, body: &str) -> String {
    format!(
        "POST {route} HTTP/1.1\r\nHost: sgpu\r\nAuthorization: {credential}\r\nContent-Length: {length}\r\n\r\n{body}"
    )
}

/// Sends all of a request, and gives all of the answer.
pub fn send(address: &str, request: &str) -> String {
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    // A refusal may come, and the connection close, before all is sent.
    let _ = socket
        .write_all(request.as_bytes())
        .and_then(|()| socket.shutdown(std::net::Shutdown::Write));
    let _ = socket.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into_owned()
}

/// The whole response. `headers` each end in CRLF, and replace the usual Host.
pub fn get(address: &str, path: &str, headers: &str) -> String {
    use std::io::{Read, Write};
    let (mut socket, mut response) =
        (std::net::TcpStream::connect(address).unwrap(), String::new());
    let host =
        if headers.contains("Host:") { String::new() } else { format!("Host: {address}\r\n") };
    write!(socket, "GET {path} HTTP/1.1\r\n{host}{headers}\r\n").unwrap();
    socket.read_to_string(&mut response).unwrap();
    response
}
