//! `sgpu containers`, on real engines and with no Slurm.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn an_engine_that_is_absent_or_hung_is_named_and_delays_nothing_else() {
    let node = Node::new("gpu 0-1 util=50", "");
    // It succeeds if it finds some other container, as of another test.
    says(&node.sgpu(&["containers"]).err, &["docker.sock", "not running"]);
    says(
        &run(node.command(&["containers"]).env("DOCKER_HOST", "ssh://far")).err,
        &["DOCKER_HOST", "unix://"],
    );

    let _hung = UnixListener::bind(node.path("docker.sock")).unwrap();
    let _daemon = node.start();
    near(&node.hold(1, "0", 2.0)["utilization_percent"], 50.0, 1.0);
    says(&node.sgpu(&["containers"]).err, &["docker.sock", "no answer within 5 s"]);
    wait_until("the daemon's warning", || {
        run(node.command(&["containers"]).env_remove("DOCKER_HOST"))
            .err
            .contains("no answer within 5 s")
    });
    assert!(!node.sgpu(&["gpus"]).ok().err.contains("docker"));
}

/// Serves an engine's API on a socket. `answer` gives a path's status and body, or None to hang.
fn serve_engine(socket: &Path, answer: impl Fn(&str) -> Option<(u16, Value)> + Send + 'static) {
    let engine = UnixListener::bind(socket).unwrap();
    std::thread::spawn(move || {
        let mut hung = Vec::new();
        for mut client in engine.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            match head.first().and_then(|line| answer(line.split(' ').nth(1)?)) {
                Some((status, body)) => drop(write!(client, "HTTP/1.0 {status} -\r\n\r\n{body}")),
                None => hung.push(client),
            }
        }
    });
}

fn running(id: &str, name: &str) -> Value {
    json!({"Id": id, "Name": name, "State": {"Pid": 9, "StartedAt": "2026-01-01T00:00:00Z"}})
}

#[test]
fn containers_whose_inspect_hangs_or_fails_are_named_and_hide_no_other() {
    let node = Node::new("gpu 0", "");
    serve_engine(&node.path("docker.sock"), |path| match path {
        "/containers/json" => {
            let first = [json!({"Id": "aa", "Names": ["/broken"]}), json!({"Id": "cc"})];
            let hung = (0..20).map(|nth| json!({"Id": format!("d{nth}"), "Names": ["/stuck"]}));
            Some((200, first.into_iter().chain(hung).chain([json!({"Id": "bb"})]).collect()))
        }
        "/containers/aa/json" => Some((500, json!({}))),
        "/containers/bb/json" => Some((200, running("bb", "/healthy"))),
        "/containers/cc/json" => Some((200, json!("nonsense"))),
        _ => None,
    });
    let ran = node.sgpu(&["containers"]).ok();
    says(&ran.out, &["healthy"]);
    says(&ran.err, &["container broken", "500", "container cc", "container stuck", "no answer"]);
}

#[test]
fn a_container_that_vanishes_midway_spoils_no_other() {
    let node = Node::new("gpu 0", "");
    serve_engine(&node.path("docker.sock"), |path| match path {
        "/containers/json" => Some((200, json!([{"Id": "aa"}, {"Id": "bb"}]))),
        "/containers/bb/json" => Some((200, running("bb", "/\u{1b}[31m"))),
        _ => Some((404, json!({}))),
    });
    std::os::unix::fs::symlink(&*SGPU, node.path("container-inspect")).unwrap();
    let mut alias = std::process::Command::new(node.path("container-inspect"));
    alias.envs(node.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))));
    says(&succeed(&mut alias), &["\nbb ", r"\u{1b}[31m"]);
    assert!(!node.sgpu(&["containers", "--json"]).ok().out.contains("\"aa\""));
}

#[cfg(feature = "rig")]
mod with_engines {
    use std::fs;
    use std::os::unix::fs::chown;
    use std::os::unix::process::CommandExt;
    use std::process::Command;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    const ANN: u32 = 61_101;

    #[test]
    fn docker_containers_have_their_cpus_gpus_and_owners() {
        let (node, docker) = (Node::new("gpu 0-3\ngpu 1 util=80\ngpu 2 util=60", ""), Docker::up());
        let [ann, bo] = [ANN, ANN + 1].map(|uid| {
            let folder = node.path(&uid.to_string());
            fs::create_dir(&folder).unwrap();
            chown(&folder, Some(uid), None).unwrap();
            folder.display().to_string()
        });
        let options = format!(
            "--gpus \"device=1,2\" --cpuset-cpus 0 -v {ann}:/w -v {bo}:/data:ro -e TOKEN=hunter2"
        );
        let train = docker.run("train", &options);
        let all = docker.run(
            "all",
            &format!("--gpus all --cpus 0.5 --label com.docker.compose.project.working_dir={bo}"),
        );
        docker
            .run("runtime", &format!("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=3 --user {ANN}"));
        docker.run("torn", &format!("-e NVIDIA_VISIBLE_DEVICES=all --user {ANN} -v {bo}:/w"));
        succeed(Command::new("mknod").arg(node.path("card")).args(["c", "195", "2"]));
        docker.run("device", &format!("--device {}:/dev/x", node.path("card").display()));
        node.script(&format!(
            "proc 1 {train} mem=3000 util=80\nproc 2 {train} mem=1000 util=20\n\
            proc 2 {all} mem=500 util=40"
        ));

        let sgpu = |arguments: &[&str]| {
            let mut command = node.command(arguments);
            command.env("DOCKER_HOST", docker.host());
            command
        };
        let daemon = Service::start(&mut sgpu(&["daemon"]), node.path("log"));
        let keys = "image user user_evidence cpuset cpus gpu_indexes gpus gpu_indexes_used \
            gpu_memory_mib utilization_percent";
        let expected = [
            ("train", json!(["tiny:1", "61101", "mount", "0", 1, [1, 2], 2, [1, 2], 4000, 50])),
            (
                "all",
                json!([
                    "tiny:1",
                    "61102",
                    "compose_folder",
                    null,
                    0.5,
                    [0, 1, 2, 3],
                    4,
                    [2],
                    500,
                    40
                ]),
            ),
            ("runtime", json!(["tiny:1", "61101", "container_user", null, null, [3], 1, [], 0, 0])),
            ("torn", json!(["tiny:1", null, "hints_disagree", null, null, [], 0, [], null, null])),
            ("device", json!(["tiny:1", null, null, null, null, [2], 1, [], 0, 0])),
        ];
        let outside = || run(&mut sgpu(&["report", "--since", "yesterday", "--json"]));
        wait_until("use outside Slurm, under its owners", || {
            let ran = outside();
            ran.code == Some(0)
                && each(&ran.json()["outside_slurm"], "key")
                    .as_array()
                    .unwrap()
                    .starts_with(&[json!("61101"), json!("61102")])
        });
        // The first readings reach back to before the work began.
        let through_daemon = wait_for("every container's figures", || {
            let listing = run(sgpu(&["containers", "--json"]).env_remove("DOCKER_HOST")).json();
            let wrong =
                expected.iter().find(|(name, fields)| container(&listing, name, keys) != *fields);
            wrong
                .inspect(|(name, _)| eprintln!("{}", container(&listing, name, keys)))
                .is_none()
                .then_some(listing)
        });
        says(&succeed(&mut sgpu(&["gpus"])), &["train", "tiny:1", "61101"]);
        daemon.stop(nix::sys::signal::Signal::SIGTERM);
        assert!(
            !String::from_utf8_lossy(&fs::read(node.path("state/sgpu.db")).unwrap())
                .contains("hunter2")
        );

        let (alone, keys) = (
            run(&mut sgpu(&["containers", "--json"])).json(),
            keys.trim_end_matches(" utilization_percent"),
        );
        for (name, _) in &expected {
            assert_eq!(container(&alone, name, keys), container(&through_daemon, name, keys));
        }
        let table = succeed(sgpu(&["containers"]).env("COLUMNS", "80"));
        assert!(
            table.lines().all(|line| line.chars().count() <= 80) && table.contains("61101?"),
            "{table}"
        );

        succeed(Command::new("install").arg(&*SGPU).arg(node.path("sgpu")));
        let mut stranger = Command::new(node.path("sgpu"));
        stranger
            .arg("containers")
            .env_clear()
            .env("DOCKER_HOST", docker.host())
            .uid(ANN)
            .gid(ANN)
            .current_dir("/");
        says(&run(&mut stranger).err, &["permission denied", "sgpu daemon"]);
    }

    /// Each connection to a socket that systemd holds would start Podman.
    #[test]
    fn the_daemon_asks_podman_only_when_its_users_containers_have_changed() {
        const OWNER: u32 = 61_177;
        let node = Node::new("gpu 0", "");
        let [podman, other] = ["podman.sock", "other.sock"].map(|name| node.path(name));
        node.configure(&format!(
            "[containers]\nrootless = false\nsockets = [{podman:?}, {other:?}]"
        ));
        let [podman_lists, other_lists] = [&podman, &other].map(|socket| {
            let count = Arc::new(AtomicUsize::new(0));
            let lists = Arc::clone(&count);
            let listed = if *socket == podman { json!([{"Id": "bb"}]) } else { json!([]) };
            serve_engine(socket, move |path| match path {
                "/containers/json" => {
                    lists.fetch_add(1, Ordering::Relaxed);
                    Some((200, listed.clone()))
                }
                _ => Some((200, running("bb", "/pod"))),
            });
            move || count.load(Ordering::Relaxed)
        });
        chown(&podman, Some(OWNER), Some(OWNER)).unwrap();
        let sgpu = |arguments: &[&str]| {
            let mut command = node.command(arguments);
            command.env_remove("DOCKER_HOST");
            command
        };
        let _daemon = Service::start(&mut sgpu(&["daemon"]), node.path("log"));
        wait_until("the daemon", || node.sgpu(&["history"]).code == Some(0));
        let is_listed = || run(&mut sgpu(&["containers", "--json"])).out.contains("\"pod\"");
        // The other engine is asked at each survey, so it counts them.
        let survey_twice = |expected: bool| {
            let before = other_lists();
            wait_until("two surveys", || is_listed() == expected && other_lists() >= before + 2);
        };
        wait_until("two surveys", || !is_listed() && other_lists() >= 2 || podman_lists() > 0);
        assert_eq!(podman_lists(), 0);

        succeed(Command::new("install").arg("/bin/sleep").arg(node.path("conmon")));
        let mut conmon = Command::new(node.path("conmon"));
        let conmon = Service::start(conmon.arg("600").uid(OWNER), node.path("conmon.log"));
        wait_until("the container", is_listed);
        survey_twice(true);
        drop(conmon);
        survey_twice(false);
        assert_eq!(podman_lists(), 1);
    }

    #[test]
    fn podman_is_read_too_and_a_rootless_engine_is_its_users() {
        for (uid, user) in
            [(0, json!([null, null])), (65_534, json!(["nobody", "rootless_engine"]))]
        {
            let node = Node::new("gpu 0-3\ngpu 2 util=70", "");
            let podman = Podman::new(&node, uid);
            podman.run("pod", "");
            node.script(&format!("proc 2 {} mem=700", podman.pid("pod")));

            let listing = podman.listing(&node);
            assert_eq!(container(&listing, "pod", "user user_evidence"), user);
            assert_eq!(
                container(
                    &listing,
                    "pod",
                    "engine image gpu_indexes_used gpu_memory_mib utilization_percent"
                ),
                json!(["podman", "localhost/tiny:1", [2], 700, 70])
            );
        }
    }

    /// Neither is packaged by Debian, so these processes are made to look as theirs do.
    #[test]
    fn enroot_and_apptainer_are_found_by_their_processes() {
        let node = Node::new("gpu 0-1", "");
        succeed(
            Command::new("install")
                .args(["-D", "/bin/busybox"])
                .arg(node.path("pyxis_7_demo/sleep")),
        );
        succeed(Command::new("install").arg("/bin/sh").arg(node.path("starter")));
        let enroot = "mount --bind . . && cd \"$PWD\" && touch .lock && mount --bind .lock .lock \
            && mkdir old && pivot_root . old && exec /sleep 600";
        let _enroot = Service::start(
            Command::new("unshare")
                .args(["--mount", "sh", "-c", enroot])
                .current_dir(node.path("pyxis_7_demo")),
            node.path("log"),
        );
        let mut apptainer = Command::new(node.path("starter"))
            .arg0("Apptainer runtime parent: torch.sif")
            .stdin(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        node.script(&format!("proc 1 {} mem=900", apptainer.id()));

        let listing = wait_for("both", || {
            let ran = node.sgpu(&["containers", "--json"]);
            (ran.out.contains("pyxis_7_demo") && ran.out.contains("torch.sif")).then(|| ran.json())
        });
        apptainer.wait().unwrap();
        assert_eq!(
            container(&listing, "pyxis_7_demo", "engine user user_evidence gpus"),
            json!(["enroot", "root", "process", null])
        );
        let torch = listing["containers"]
            .as_array()
            .unwrap()
            .iter()
            .find(|each| each["image"] == "torch.sif")
            .unwrap();
        assert_eq!(
            [&torch["engine"], &torch["gpu_memory_mib"]],
            [&json!("apptainer"), &json!(900)]
        );
    }
}
