//! The collector on loopback with a shared key, and nodes whose hooks the test calls.

#[cfg(feature = "rig")]
mod admins;
mod bill;
mod health;
#[cfg(feature = "rig")]
mod postgres;
mod rejected;
mod released_messages;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::wire::{claim, keyed, request, send};
use crate::support::*;

const KEY: &str = "0123456789abcdef0123456789abcdef";

/// The collector's host.
pub struct Head {
    pub host: Node,
    address: String,
    /// More lines under `[collector]`.
    settings: String,
}

impl Head {
    pub fn start(settings: &str) -> (Self, Service) {
        let mut head = Self {
            host: Node::new("", ""),
            address: "127.0.0.1:0".to_owned(),
            settings: settings.to_owned(),
        };
        write_secret(&head.host.path("key"), &format!("{KEY}\r\n"));
        let service = head.restart();
        (head, service)
    }

    pub fn restart(&mut self) -> Service {
        let configure = |head: &Self| {
            let (address, key, more) = (&head.address, head.host.path("key"), &head.settings);
            head.host.configure(&format!(
                "[collector]\nlisten = {address:?}\nkey_file = {key:?}\n{more}"
            ));
        };
        configure(self);
        fs::write(self.host.path("log"), "").unwrap();
        let service = Service::start(&mut self.host.command(&["collector"]), self.host.path("log"));
        self.address = wait_for("the collector", || {
            Some(service.log().split_once("answering at ")?.1.split_once('\n')?.0.to_owned())
        });
        configure(self);
        service
    }

    pub fn node(&self, name: &str) -> Node {
        self.node_with(name, &format!("url = \"http://{}\"", self.address))
    }

    fn node_with(&self, name: &str, settings: &str) -> Node {
        let key = self.host.path("key");
        Node::new(
            "gpu 0-1 util=50",
            &format!(
                "node = {name:?}\n[collector]\ninterval = \"1s\"\nkey_file = {key:?}\n{settings}"
            ),
        )
    }

    /// Waits until the collector's books, up to now, are the sum of what the nodes recorded.
    #[track_caller]
    fn agrees_with(&self, nodes: &[&Node], runs: usize) {
        let until = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
        let has_passed = |node: &&Node| {
            seconds(&node.own(&["report", "--week"])["to"]) >= seconds(&json!(until))
        };
        wait_until("the nodes' books", || nodes.iter().all(has_passed));
        let question = ["report", "--since", "yesterday", "--until", &until, "--json"];
        let keys = [
            "capacity_gpu_seconds",
            "unavailable_gpu_seconds",
            "gpu_seconds",
            "busy_gpu_seconds",
            "energy_joules",
        ];
        wait_until("the same totals", || {
            let central = self.host.sgpu(&question);
            let Ok(central) = serde_json::from_str::<Value>(&central.out) else { return false };
            let own: Vec<Value> =
                nodes.iter().map(|node| node.own(&question[..5])["total"].take()).collect();

            let sum = |key: &str| own.iter().filter_map(|total| total[key].as_f64()).sum::<f64>();
            keys.iter().all(|key| {
                central["total"][key]
                    .as_f64()
                    .is_some_and(|figure| (figure - sum(key)).abs() < 1e-4)
            })
        });
        assert_eq!(
            self.host.sgpu(&["history", "-a", "--json"]).json()["jobs"].as_array().unwrap().len(),
            runs
        );
        says(&self.host.sgpu(&["admin", "check"]).ok().out, &["is sound"]);
    }
}

#[test]
fn nothing_is_lost_when_the_collector_is_killed_or_restored() {
    let (mut head, collector) = Head::start("");
    let nodes = ["n1", "n2"].map(|name| head.node(name));
    let ([a, b], _daemons) = (&nodes, nodes.each_ref().map(Node::start));
    a.hold(1, "0", 1.0);
    head.agrees_with(&[a, b], 1);
    let backup = head.host.path("backup");
    head.host.sgpu(&["admin", "backup", backup.to_str().unwrap()]).ok();

    b.hook("prolog", 2, "0,1");
    head.host.run_when(2, "its start", |_| true);
    collector.stop(Signal::SIGKILL);
    b.finish(2, "0,1");
    let own = a.sgpu(&["history", "-a", "--json"]);
    says(&own.err, &["only this node's own records", "is not running"]);
    assert_eq!(each(&own.json()["jobs"], "job_id"), json!(["1"]));
    head.host.sgpu(&["history"]).fails(1, &["the collector at", "is not running"]);
    a.hold(3, "1", 1.0);
    let collector = head.restart();
    head.agrees_with(&[a, b], 3);

    assert_eq!(collector.stop(Signal::SIGTERM), Some(0));
    fs::remove_dir_all(head.host.path("state")).unwrap();
    fs::create_dir(head.host.path("state")).unwrap();
    fs::copy(backup, head.host.path("state/collector.db")).unwrap();
    let _collector = head.restart();
    head.agrees_with(&[a, b], 3);
}

#[test]
fn a_node_restored_from_a_backup_overwrites_nothing() {
    let (head, _collector) = Head::start("");
    let node = head.node("n1");
    let daemon = node.start();
    node.hold(1, "0", 1.0);
    node.sgpu(&["admin", "backup", node.path("backup").to_str().unwrap()]).ok();
    let second = node.hold(2, "0", 2.0);
    daemon.stop(Signal::SIGTERM);

    fs::remove_dir_all(node.path("state")).unwrap();
    fs::create_dir(node.path("state")).unwrap();
    fs::copy(node.path("backup"), node.path("state/sgpu.db")).unwrap();
    let _daemon = node.start();
    node.hold(3, "0", 1.0);
    let runs = head.host.sgpu(&["history", "-a", "--json"]).json();
    assert_eq!(each(&runs["jobs"], "job_id"), json!(["3", "2", "1"]));
    assert_eq!(runs["jobs"][1]["gpu_seconds"], second["gpu_seconds"]);
    let report = head.host.sgpu(&["report", "--since", "yesterday", "--json"]).json();
    assert_balanced(&report);
    assert_eq!(report["total"]["gpu_seconds"], runs["total"]["gpu_seconds"]);
    head.host.sgpu(&["admin", "check"]).ok();
}

#[test]
fn readings_that_are_not_due_yet_are_no_gap_and_make_only_their_own_node_old() {
    let (head, _collector) = Head::start("");
    let [prompt, slow] = ["n1", "n2"].map(|name| head.node(name));
    let settings = fs::read_to_string(slow.path("sgpu.toml")).unwrap();
    fs::write(slow.path("sgpu.toml"), settings.replace("\"1s\"", "\"30s\"")).unwrap();
    let _daemons = [&prompt, &slow].map(Node::start);
    prompt.hook("prolog", 1, "0");
    slow.hook("prolog", 2, "0");
    // A query on a node makes it send its records. After this one, n2 waits for its interval.
    slow.run_when(2, "its time", |run| number(&run["gpu_seconds"]) >= 3.0);

    let age = |words: &[&str]| {
        head.host.sgpu(&[words, &["--json"]].concat()).json()["reading_age_seconds"].as_f64()
    };
    wait_until("n2's readings to age", || age(&["-w", "n2"]) > Some(8.0));
    for (view, shows_n2) in
        [(&[][..], true), (&["-w", "n1"], false), (&["idle"], true), (&["idle", "-w", "n1"], false)]
    {
        assert_eq!(age(view).unwrap() > 8.0, shows_n2, "{view:?}");
    }

    let run = head.host.run_when(2, "its record", |_| true);
    let timeline = &run["devices"][0]["timeline"];
    let steps = timeline["utilization_percent"].as_array().unwrap();
    assert_eq!(steps.last(), Some(&json!(50.0)), "{timeline}");
    near(&run["gpu_seconds"], number(&timeline["step_seconds"]) * steps.len() as f64, 0.1);
}

#[test]
fn a_silent_node_is_named_until_it_is_retired() {
    let (head, _collector) = Head::start("");
    let node = head.node("n1");
    let daemon = node.start();
    node.hold(1, "0", 1.0);
    near(&head.host.sgpu(&["history", "--json"]).json()["reading_age_seconds"], 0.0, 10.0);
    head.host.sgpu(&["admin", "retire", "n1"]).fails(1, &["stop its daemon"]);
    daemon.stop(Signal::SIGKILL);

    wait_until("the silence", || {
        head.host.sgpu(&["history"]).ok().err.contains("records from n1 have not reached")
    });
    let report = head.host.sgpu(&["report", "--since", "yesterday", "--json"]).json();
    assert_eq!(each(&report["lacking_nodes"], "name"), json!(["n1"]));
    assert!(number(&report["total"]["unavailable_gpu_seconds"]) > 20.0);
    head.host.sgpu(&["admin", "retire", "n1"]).ok();
    assert_eq!(head.host.sgpu(&["history", "--json"]).json()["lacking_nodes"], json!([]));
}

#[test]
fn forged_and_broken_requests_are_refused_with_the_cause() {
    let (head, _collector) = Head::start("");
    let signed = |route: &str, body: &str| keyed(KEY, &claim(route, body.as_bytes()));
    let post = |route: &str, body: &str| request(route, &signed(route, body), body.len(), body);
    let (runs, good) = ("/v1/runs", post("/v1/runs", "{\"unheard_of\": 1}"));
    says(&send(&head.address, &good), &["200 OK"]);

    let mut skewed: Value = serde_json::from_str(&claim(runs, b"{}")).unwrap();
    skewed["time"] = json!(skewed["time"].as_i64().unwrap() + 3_600_000);
    for (request, words) in [
        (good, ["401", "replay"]),
        (request(runs, "", 2, "{}"), ["401", "signed with its key"]),
        (request(runs, &keyed("another", &claim(runs, b"{}")), 2, "{}"), ["401", "another key"]),
        (request(runs, &signed(runs, "{}"), 3, "{ }"), ["401", "altered"]),
        (request("/v1/job", &signed(runs, "{}"), 2, "{}"), ["401", "another request"]),
        (request(runs, &keyed(KEY, &skewed.to_string()), 2, "{}"), ["401", "clock"]),
        (request(runs, &signed(runs, ""), 2 << 20, ""), ["413", "larger than 1 MiB"]),
        (request("/v1/push", &signed("/v1/push", ""), 9 << 20, ""), ["413", "larger than 8 MiB"]),
        (request(runs, &signed(runs, "{}"), 2, "{"), ["400", "cut short"]),
        (post("/v1/push", "[1, 2"), ["400", "malformed"]),
        (request(runs, &"x".repeat(20_000), 2, "{}"), ["431", "Too Large"]),
    ] {
        says(&send(&head.address, &request), &words);
    }
}

#[test]
fn stalled_clients_are_dropped_and_shut_out_nobody() {
    let (head, _collector) = Head::start("");
    let connect = |text: &str| {
        let mut socket = TcpStream::connect(&head.address).unwrap();
        socket.write_all(text.as_bytes()).unwrap();
        socket
    };
    let slow = connect(&request("/v1/runs", &keyed(KEY, &claim("/v1/runs", b"{}")), 2, "{"));
    head.host.sgpu(&["history"]).ok();
    let mut stalled: Vec<TcpStream> = (0..600).map(|_| connect("POST /v1/ru")).collect();
    head.host.sgpu(&["history"]).ok();

    let rest = |mut socket: &TcpStream| {
        let mut text = String::new();
        socket.read_to_string(&mut text).map(|_| text).unwrap_or_default()
    };
    assert!(!rest(&stalled.pop().unwrap()).contains("200"));
    says(&rest(&slow), &["408", "did not arrive within 10s"]);
}

#[test]
fn wrong_settings_say_what_to_do() {
    let node = Node::new("", "");
    let [open, short] = ["open", "short"].map(|name| node.path(name));
    fs::write(&open, KEY).unwrap();
    write_secret(&short, "1234");
    write_secret(&node.path("key"), KEY);
    let with_key =
        |more: &str| format!("listen = \"127.0.0.1:0\"\nkey_file = {:?}\n{more}", node.path("key"));
    for (settings, word) in [
        (String::new(), "set `listen"),
        ("url = \"head:9410\"".to_owned(), "http://head:9410"),
        (format!("listen = \"127.0.0.1:0\"\nkey_file = {open:?}"), "chmod 600"),
        (format!("listen = \"127.0.0.1:0\"\nkey_file = {short:?}"), "shorter than 32"),
        (with_key("database = \"postgres://sgpu:hunter2@localhost/sgpu\""), "password_file"),
        (with_key("cert_file = \"/cert\""), "cert_key_file"),
    ] {
        node.configure(&format!("[collector]\n{settings}"));
        node.sgpu(&["collector"]).fails(1, &[word]);
    }
}

#[cfg(feature = "rig")]
mod with_services {
    use std::path::Path;
    use std::process::Command;

    use super::*;

    /// Writes `cert`, for 127.0.0.1, and its `cert-key`.
    pub fn certify(folder: &Path) {
        let options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
            -subj /CN=test -keyout cert-key -out cert \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
        succeed(Command::new("openssl").args(options.split_whitespace()).current_dir(folder));
    }

    #[test]
    fn a_store_moves_to_postgresql_which_two_collectors_share() {
        let (mut first, collector) = Head::start("");
        let server = Postgres::up(&[]);
        let node = first.node("n1");
        let daemon = node.start();
        node.hold(1, "0", 1.0);
        daemon.stop(Signal::SIGTERM);
        collector.stop(Signal::SIGTERM);

        first.settings = format!("database = {:?}", server.url());
        drop(first.restart());
        first.host.sgpu(&["admin", "move"]).ok();
        first.host.sgpu(&["admin", "move"]).fails(1, &["has records already"]);
        let (collector, (second, _other)) = (first.restart(), Head::start(&first.settings));
        second.host.run_when(1, "the moved run", |_| true);

        let both = format!("url = [\"http://{}\", \"http://{}\"]", first.address, second.address);
        let nodes = ["n2", "n3"].map(|name| first.node_with(name, &both));
        let ([a, b], _daemons) = (&nodes, [&nodes[0], &nodes[1], &node].map(Node::start));
        a.hook("prolog", 2, "0");
        b.hold(3, "0,1", 2.0);
        server.run("restart", &[]).ok();
        a.finish(2, "0");
        first.agrees_with(&[&node, a, b], 3);

        drop(_daemons);
        let _daemons = [a, b].map(Node::start);
        a.hook("prolog", 4, "1");
        collector.signal(Signal::SIGSTOP);
        assert!(
            (0..4).all(|_| !b.sgpu(&["history"]).ok().err.contains("own records")),
            "the other takes over"
        );
        collector.stop(Signal::SIGKILL);
        b.hold(5, "0", 1.0);
        a.finish(4, "1");
        for (job, node) in [(4, a), (5, b)] {
            let own = node.own(&["job", &job.to_string()])["total"].take();
            second.host.run_when(job, "its figures", |run| {
                run["end"].is_string()
                    && run["gpu_seconds"] == own["gpu_seconds"]
                    && run["busy_gpu_seconds"] == own["busy_gpu_seconds"]
            });
        }
        second.host.sgpu(&["admin", "check"]).ok();
    }

    #[test]
    fn tls_protects_both_the_nodes_and_the_database() {
        let (files, stranger) = (open_folder(), open_folder());
        [&files, &stranger].iter().for_each(|folder| certify(folder.path()));
        let [cert, key, password] =
            ["cert", "cert-key", "password"].map(|name| files.path().join(name));
        succeed(Command::new("chown").arg("postgres").arg(&key));
        write_secret(&password, "secret\n");
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let options = format!(
            "-p {port} -h 127.0.0.1 -c ssl=on -c ssl_cert_file={} -c ssl_key_file={}",
            cert.display(),
            key.display()
        );
        let _server = Postgres::up(&[&options]);

        let database = |cert: &Path| {
            format!(
                "database = \"postgres://sgpu@127.0.0.1:{port}/postgres\
                 ?sslmode=verify-full&sslrootcert={}\"\npassword_file = {password:?}",
                cert.display()
            )
        };
        let (head, _collector) = Head::start(&format!(
            "cert_file = {cert:?}\ncert_key_file = {key:?}\nca_file = {cert:?}\n{}",
            database(&cert)
        ));
        let node = head
            .node_with("n1", &format!("url = \"https://{}\"\nca_file = {cert:?}", head.address));
        let _daemon = node.start();
        node.hold(1, "0", 1.0);
        head.agrees_with(&[&node], 1);

        let other = stranger.path().join("cert");
        let doubter = head.node_with(
            "n2",
            &format!(
                "url = \"https://{}\"\nca_file = {other:?}\n{}",
                head.address,
                database(&other)
            ),
        );
        doubter.sgpu(&["history"]).fails(1, &["certificate"]);
        doubter.sgpu(&["admin", "check"]).fails(1, &["certificate"]);
    }

    #[test]
    fn a_skewed_clock_is_named_as_the_cause() {
        let (head, _collector) = Head::start("");
        let node = head.node("n1");
        let library = succeed(Command::new("faketime").args(["now", "printenv", "LD_PRELOAD"]));
        for (skew, words) in [
            ("+100", "the clock of this node is 100 s ahead of the collector's"),
            ("+1h", "is 60 min ahead of the collector's: set both clocks"),
        ] {
            let mut command = node.command(&["daemon"]);
            command
                .env("LD_PRELOAD", library.trim())
                .env("FAKETIME", skew)
                .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
            let daemon = Service::start(&mut command, node.path("log"));
            wait_until(words, || daemon.log().contains(words));
        }
    }
}
