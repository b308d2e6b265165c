//! `sgpu web`, with no Slurm.

use nix::sys::signal::Signal;

use crate::support::wire::get;
use crate::support::*;

/// Waits for the link that `sgpu web` prints, and gives its address and token.
pub fn link(web: &Service) -> (String, String) {
    wait_for("the link", || {
        let log = web.log();
        let (address, token) =
            log.split_once("http://")?.1.split_once('\n')?.0.split_once("/?token=")?;
        Some((address.replace("localhost", "127.0.0.1"), token.to_owned()))
    })
}

#[test]
fn only_the_token_and_a_local_host_get_a_page_and_names_stay_text() {
    let node = Node::new("gpu 0-1 util=40", "node = 'n1'");
    let _daemon = node.start();
    succeed(node.hook_command("prolog", 1, "0").env("SLURM_JOB_ACCOUNT", "\"><script>x</script>"));
    node.run_when(1, "a reading", |run| number(&run["measured_gpu_seconds"]) > 1.0);
    let web = Service::start(&mut node.command(&["web"]), node.path("web.log"));
    let (address, token) = link(&web);
    says(&web.log(), &["ssh -N -L"]);

    let cookie = format!("Cookie: a=b; sgpu{}={token}\r\n", address.split(':').nth(1).unwrap());
    for (path, headers) in [
        ("/history".to_owned(), ""),
        ("/history?token=0".to_owned(), ""),
        (format!("/history?token={token}"), "Host: localhost.example.org\r\n"),
    ] {
        let refusal = get(&address, &path, headers);
        assert!(
            refusal.starts_with("HTTP/1.1 403")
                && !refusal.contains("alice")
                && !refusal.contains(&token),
            "{refusal}"
        );
    }
    for (path, status, words) in [
        ("/", 200, "only the jobs that sgpu knows"),
        ("/history?user=alice&state=r", 200, "1 run: "),
        ("/history?user=%22%3E%3Cscript%3E", 200, "No run"),
        ("/history?since=soon", 400, "as a time: write 2026-03-01"),
        ("/job?id=1", 200, "40% utilized"),
        ("/job?id=2", 200, "no record"),
        ("/node?name=n1", 200, "Tensor activity"),
        ("/node?name=n1&since=7d", 200, "the last two days"),
        ("/report?since=2026-03-01T00:00:00Z", 200, "since=2026-03-01T00:00:00Z"),
        ("/node?name=n2", 400, "no daemon reports"),
        ("/report?by=account", 200, "By account"),
        ("/else", 404, "no such page"),
    ] {
        let page = get(&address, path, &cookie);
        says(&page, &[&format!("HTTP/1.1 {status}"), words]);
        assert!(!page.contains("<script"), "{page}");
    }
    assert_eq!(web.stop(Signal::SIGINT), Some(0));
}
