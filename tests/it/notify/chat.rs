//! `deploy/sgpu-to-chat`, against a webhook on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use super::*;

/// Answers one request with each status. Gives its URL, and the first line and body of each request.
fn webhook(statuses: &'static [u16]) -> (String, mpsc::Receiver<(String, Value)>) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/hooks/secret-token", server.local_addr().unwrap());
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (status, client) in statuses.iter().zip(server.incoming()) {
            let mut client = BufReader::new(client.unwrap());
            let lines = (&mut client).lines().map(Result::unwrap);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: "));
            let mut body = vec![0; length.unwrap().parse().unwrap()];
            client.read_exact(&mut body).unwrap();
            sender.send((head[0].clone(), serde_json::from_slice(&body).unwrap())).unwrap();
            write!(client.get_mut(), "HTTP/1.1 {status} Status\r\nContent-Length: 0\r\n\r\n")
                .unwrap();
        }
    });
    (url, requests)
}

#[test]
fn the_example_posts_to_a_webhook_and_keeps_its_url_secret() {
    let (url, requests) = webhook(&[302, 200, 503, 200]);
    let node = Node::new("gpu 0", "");
    let [program, url_file] = ["sgpu-to-chat", "chat-url"].map(|name| node.path(name));
    succeed(Command::new("install").arg(repo("deploy/sgpu-to-chat")).arg(&program));
    node.configure(&format!("[notify]\ncommand = [{program:?}, {url_file:?}]\ninterval = '1s'"));
    let (daemon, records) = start(&node);

    let test = || doctor(&node, &["--test-notify"]);
    says(&test(), &["\"fault\"", "cannot read", "chat-url"]);
    write_secret(&url_file, "\n");
    says(&test(), &["\"fault\"", "has no URL"]);
    write_secret(&url_file, &format!("{url}\r\n"));
    succeed(Command::new("chmod").arg("640").arg(&url_file));
    says(&test(), &["\"fault\"", "chmod 600"]);
    succeed(Command::new("chmod").arg("600").arg(&url_file));
    says(&test(), &["\"fault\"", "HTTP status 302"]);
    says(&test(), &["\"ok\""]);

    let name = "``` <!channel> @all & co";
    records.add_action("stall", 1, json!({"job": {"raw_id": 1, "name": name}}));
    wait_until("the second attempt", || daemon.log().contains("works again"));
    let requests: Vec<(String, Value)> = requests.try_iter().collect();
    assert_eq!(requests.len(), 4);
    assert_eq!(requests[2], requests[3]);
    let (line, body) = &requests[3];
    assert_eq!(line, "POST /hooks/secret-token HTTP/1.1");
    let start = "```\nJob 1 (''' &lt;!channel&gt; @\u{200b}all &amp; co) on lab seems to hang\n";
    says(body["text"].as_str().unwrap(), &[start, "sgpu job 1\n```"]);
    says(&daemon.log(), &["HTTP status 503"]);
    assert!(!daemon.log().contains("secret-token"));
}
