//! User names that can be looked up only some time after the daemon has started.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::flood::{BOB, as_bob};
use crate::support::*;

#[test]
fn a_user_who_is_unknown_at_first_gets_a_name_and_rights_later() {
    let node = Node::new("gpu 0-1", "private_data = true\n[access]\nadmins = ['latecomer']");
    fs::write(node.path("passwd"), "root:x:0:0::/root:/bin/sh\n").unwrap();
    // It ends when its input is closed.
    let mut process = Command::new("cat").uid(BOB).stdin(Stdio::piped()).spawn().unwrap();
    node.script(&format!("proc 1 {} mem=100", process.id()));

    // The daemon has a list of users of its own, in its own mount namespace.
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", "mount --bind \"$0\" /etc/passwd && exec \"$1\" daemon"]);
    command.arg(node.path("passwd")).arg(&*SGPU);
    let plain = node.command(&[]);
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("PATH", "/usr/bin:/bin");
    let _daemon = Service::start(&mut command, node.path("log"));
    wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
    node.hold(1, "0", 1.0);

    let user_on_gpu = || {
        let ran = node.sgpu(&["gpus", "--json"]);
        (ran.code == Some(0)).then(|| ran.json()["gpus"][1]["processes"][0]["user"].clone())
    };
    let users_seen_by_bob =
        || each(&as_bob(&node, &["history", "-a", "--json"]).json()["jobs"], "user");
    assert_ne!(user_on_gpu(), Some(json!("latecomer")));
    assert_eq!(users_seen_by_bob(), json!([]));

    let mut passwd = fs::File::options().append(true).open(node.path("passwd")).unwrap();
    writeln!(passwd, "latecomer:x:{BOB}:{BOB}::/:/bin/sh").unwrap();
    wait_until("the name", || user_on_gpu() == Some(json!("latecomer")));
    wait_until("an admin's rights", || users_seen_by_bob() == json!(["alice"]));
    process.wait().unwrap();
}
