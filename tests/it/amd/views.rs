//! The graph and the pages, on a node that has only AMD cards. The cluster's page needs Slurm, and is
//! tested in `slurm::amd`.

use super::*;
use crate::support::wire::get;
use crate::web::link;

#[test]
fn the_graph_and_the_pages_show_amd_cards_and_none_speaks_of_nvidia() {
    let cards = "gpu 0 util=60 mem=2000\ngpu 1 partition=dpx util=30";
    let node = Node::amd(cards, &format!("node = 'n1'\n{FAST}"));
    let _daemon = start(&node);
    node.hook("prolog", 7, "0");
    await_measured(&node, 7, &[3.0]);
    node.script_amd("gpu 0 ecc_uncorrected=2");

    let terminal = Terminal::run(&node.command(&["graph", "-i", "0.1"]));
    let screen = terminal.shows(&["MI300X", "7 alice", "60%", "2000/196592 MiB", "30%"]);
    assert!(dots(&screen) > 0, "{screen}");
    assert_no_word_of_nvidia(&screen);

    node.finish(7, "0");
    let web = Service::start(&mut node.command(&["web"]), node.path("web.log"));
    let (address, token) = link(&web);
    let cookie = format!("Cookie: sgpu{}={token}\r\n", address.split(':').nth(1).unwrap());
    for (path, words) in [
        ("/history", "alice"),
        ("/job?id=7", "60% utilized"),
        ("/node?name=n1", "MI300X"),
        ("/report?since=yesterday", "GPUs that reported faults"),
    ] {
        // The ECC errors are read as the job ends, and reach the report a moment later.
        let page = wait_for(words, || {
            Some(get(&address, path, &cookie)).filter(|page| page.contains(words))
        });
        says(&page, &["HTTP/1.1 200"]);
        assert_no_word_of_nvidia(&page);
    }
}
