//! The messages of the first release, sent to this build. `tests/released/README.md` describes them.

use super::*;

/// The messages are dated in 2026, and must not expire.
const KEEP_FOREVER: &str = "[retention]\nsamples = '36500d'\nquarter_hours = '36500d'";

fn exchanges(name: &str) -> Vec<Value> {
    let file = fs::File::open(repo("tests/released/messages-1").join(name)).unwrap();
    let reader: Box<dyn Read> = if name.ends_with(".gz") {
        Box::new(flate2::read::GzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let text = std::io::read_to_string(reader).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Sends the request of a recorded exchange, and gives the response.
#[track_caller]
fn repeat(head: &Head, exchange: &Value) -> Value {
    let route = exchange["route"].as_str().unwrap();
    let body = exchange["request"].to_string();
    let credential = keyed(KEY, &claim(route, body.as_bytes()));
    let response = send(&head.address, &request(route, &credential, body.len(), &body));
    assert!(response.starts_with("HTTP/1.1 200"), "{route}: {response}");
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// A later release may add fields and sums, and may reword text that is meant for people.
fn assert_keeps(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (_, Value::Object(fields)) => {
            for (key, field) in fields {
                if ["message", "advice", "evidence", "outcome"].contains(&key.as_str()) {
                    assert_eq!(now[key].is_string(), field.is_string(), "{path}.{key}");
                } else {
                    assert_keeps(&now[key], field, &format!("{path}.{key}"));
                }
            }
        }
        (Value::Array(now), Value::Array(then))
            if now.len() == then.len() || (path.ends_with(".usage") && now.len() > then.len()) =>
        {
            for (now, then) in now.iter().zip(then) {
                assert_keeps(now, then, path);
            }
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

#[test]
fn the_first_releases_batches_and_queries_get_the_same_answers() {
    let (head, _collector) = Head::start(KEEP_FOREVER);
    for exchange in exchanges("records.jsonl.gz") {
        let response = repeat(&head, &exchange);
        for key in ["cursor", "floor", "rejected", "new"] {
            assert_eq!(response[key], exchange["response"][key], "{key}");
        }
    }
    for exchange in exchanges("queries.jsonl") {
        let route = exchange["route"].as_str().unwrap();
        assert_keeps(&repeat(&head, &exchange)["answer"], &exchange["response"]["answer"], route);
    }
    says(&head.host.sgpu(&["admin", "check"]).ok().out, &["is sound"]);
}

#[test]
fn the_first_releases_spool_files_become_a_run() {
    let node = Node::new("gpu 0", &format!("node = 'dgx1'\ncluster = 'rig'\n{KEEP_FOREVER}"));
    fs::create_dir_all(node.path("state/spool")).unwrap();
    for (order, name) in ["prolog.json", "epilog.json"].into_iter().enumerate() {
        let released = repo("tests/released/messages-1/spool").join(name);
        fs::copy(released, node.path(&format!("state/spool/{order}-{name}"))).unwrap();
    }
    let _daemon = node.start();
    let run = node.run_when(1, "its end", |run| run["end"].is_string());
    assert_eq!([&run["user"], &run["account"]], ["alice", "vision"]);
    near(&run["gpu_seconds"], 0.072, 0.002);
}

#[test]
fn a_batch_of_a_later_version_is_refused_so_that_its_node_keeps_it() {
    let (head, _collector) = Head::start(KEEP_FOREVER);
    let mut batch = exchanges("records.jsonl.gz").remove(0)["request"].take();
    batch["version"] = json!(999);
    let body = batch.to_string();
    let credential = keyed(KEY, &claim("/v1/push", body.as_bytes()));
    let response = send(&head.address, &request("/v1/push", &credential, body.len(), &body));
    says(&response, &["HTTP/1.1 422", "version 999", "Upgrade sgpu on the collector's host"]);
}
