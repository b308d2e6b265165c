//! Holds this build to what earlier releases stored and printed: see `tests/released/README.md`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::cluster::cluster;
use super::rig::Rig;
use crate::support::*;

/// The type of each field, by its path. A field that was null has none.
type Shape = BTreeMap<String, Option<String>>;

fn shape(value: &Value, path: String, all: &mut Shape) {
    let kind = match value {
        Value::Null => None,
        Value::Bool(_) => Some("boolean"),
        Value::Number(_) => Some("number"),
        Value::String(_) => Some("string"),
        Value::Array(items) => {
            items.iter().for_each(|item| shape(item, format!("{path}[]"), all));
            Some("list")
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| shape(field, format!("{path}.{key}"), all));
            Some("object")
        }
    };
    let known = all.entry(path).or_default();
    *known = known.take().or(kind.map(str::to_owned));
}

fn read(path: &Path) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

fn write(path: &Path, value: &Value) {
    fs::write(path, serde_json::to_string_pretty(value).unwrap() + "\n").unwrap();
}

#[test]
fn every_json_answer_keeps_its_fields() {
    let (rig, docker) = (Rig::up(&[]), Docker::up());
    std::os::unix::fs::symlink(docker.socket(), rig.run_file("dgx1", "docker.sock")).unwrap();
    let stranger = std::process::id();
    rig.set_gpus(
        "dgx2",
        &format!(
            "gpu 0-7\nmig 7 0 profile=3g.40gb\n\
             proc 7 {stranger} mem=9 slot=0\ngpu 6 util=30\nproc 6 {stranger} mem=500"
        ),
    );
    let (_collector, daemons) = cluster(&rig, "");
    let start = Docker::run_line("serve", "--gpus device=${SLURM_JOB_GPUS%,*}");
    let busy = rig.submit(
        "alice",
        "-w dgx1 -A vision -t 600 --gres=gpu:2",
        &format!("docker {start}; GPUS=0 gpu-work 600 80 20000 sm=60 tensor=30 power=420"),
    );
    let idle = rig.submit("bob", "-w dgx1 -t 600 --gres=gpu:1", "sleep 600");
    let wide = rig.submit("bob", "-N2 --gres=gpu:1", "gpu-work 3 50");
    rig.submit("bob", "-w dgx1 --gres=gpu:8", "true");
    rig.ended("head", &wide);
    script_gpus(&rig.run_file("dgx1", "gpus/state"), "xid 0 79");
    wait_until("the container", || !docker.command("ps --quiet").is_empty());
    let inside = format!("proc 0 {} mem=900", docker.pid("serve"));
    script_gpus(&rig.run_file("dgx1", "gpus/state"), &inside);
    rig.running("head", &busy, 40.0);
    rig.runs_when("head", &busy, "its container", |runs| runs[0]["containers"] == json!(["serve"]));

    let file = repo("tests/released/shapes.json");
    let folder = std::env::var_os("SGPU_RELEASE").map(|format| repo("tests/released").join(format));
    let mut shapes: BTreeMap<String, Shape> = serde_json::from_value(read(&file)).unwrap();
    fs::copy(repo("tests/cases/compose/plain-two-gpus/compose.yaml"), rig.path("compose.yaml"))
        .unwrap();
    for (command, promised) in &mut shapes {
        let mut now = Shape::new();
        wait_until(&format!("the fields of `sgpu {command}`"), || {
            let printed = rig.sgpu("dgx1", "root", command).out;
            for answer in serde_json::Deserializer::from_str(&printed).into_iter() {
                shape(&answer.unwrap(), String::new(), &mut now);
            }
            // A field that had a value in this scene must have one again: null would hide its loss.
            let is_kept = |(path, kind): &(&String, &Option<String>)| {
                now.get(*path).is_some_and(|now| kind.is_none() || now == *kind)
            };
            let broken = promised.iter().find(|field| !is_kept(field));
            broken.inspect(|field| eprintln!("not yet {field:?}")).is_none() && now.len() > 1
        });
        now.append(promised);
        *promised = now;
    }

    let Some(folder) = folder else { return };
    write(&file, &json!(shapes));
    let until = chrono::Utc::now().format("%FT%TZ").to_string();
    rig.slurm("scancel -u bob");
    rig.slurm("scancel -u alice");
    [busy, idle].iter().for_each(|job| drop(rig.ended("head", job)));
    let dump = "JobID|JobName|User|Account|Partition|State|Start|End|NodeList|AllocTRES\n\
        90|old|alice|vision|main|FAILED|2026-03-02T10:00:00|2026-03-03T11:00:00|dgx1|cpu=2,gres/gpu=3\n";
    fs::write(rig.path("dump"), dump).unwrap();
    rig.sgpu("head", "root", "import sacct dump").ok();
    assert_eq!(daemons.map(|daemon| daemon.stop(Signal::SIGTERM)), [Some(0); 2]);
    keep_stores(&rig, &folder, &until);
}

fn keep_stores(rig: &Rig, folder: &Path, until: &str) {
    fs::create_dir(folder).expect("a released store is never written again");
    let commands = [
        "history -a -S 2026-03-01".to_owned(),
        "job 1 2 3 90".to_owned(),
        format!("report -S 2026-03-01 -E {until}"),
    ];
    for (host, name) in [("dgx1", "sgpu"), ("head", "collector")] {
        rig.sgpu(host, "root", &format!("admin backup {name}.db")).ok();
        let answer = |command: &String| {
            (
                command.clone(),
                rig.sgpu(host, "root", &format!("{command} --json --db {name}.db")).json(),
            )
        };
        write(&folder.join(format!("{name}.json")), &commands.iter().map(answer).collect());
        succeed(
            Command::new("install").arg("-m644").arg(rig.path(&format!("{name}.db"))).arg(folder),
        );
    }
    let (server, host) = (Postgres::up(&[]), Node::new("", ""));
    host.configure(&format!("collector.database = {:?}", server.url()));
    host.sgpu(&["admin", "move", rig.path("collector.db").to_str().unwrap()]).ok();
    let dump = succeed(Command::new("pg_dump").args(["--no-owner", &server.url()]));
    let is_portable =
        |line: &&str| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict");
    fs::write(
        folder.join("postgres.sql"),
        dump.split_inclusive('\n').filter(is_portable).collect::<String>(),
    )
    .unwrap();
    succeed(
        Command::new("gzip")
            .args(["-9n", "sgpu.db", "collector.db", "postgres.sql"])
            .current_dir(folder),
    );
}

/// Later releases may add fields, and word their findings otherwise.
fn assert_has(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (_, Value::Object(fields)) => {
            let stored = fields.iter().filter(|(key, _)| {
                !["findings", "lacking_nodes", "reading_age_seconds"].contains(&key.as_str())
            });
            stored.for_each(|(key, field)| assert_has(&now[key], field, &format!("{path}.{key}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_has(now, then, path));
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}

fn assert_answers(host: &Node, answers: &Path, store: &Path) {
    for (command, then) in read(answers).as_object().unwrap() {
        let mut words: Vec<&str> = command.split(' ').collect();
        words.extend(["--json", "--db", store.to_str().unwrap()]);
        assert_has(&host.sgpu(&words).json(), then, &format!("{}: {command}: ", store.display()));
    }
}

#[test]
fn the_stores_of_every_released_format_open_whole() {
    let folders: Vec<PathBuf> =
        glob::glob(repo("tests/released/format-*").to_str().unwrap()).unwrap().flatten().collect();
    assert!(!folders.is_empty());
    for (folder, name) in folders
        .iter()
        .flat_map(|folder| ["sgpu.db", "collector.db", "postgres.sql"].map(|name| (folder, name)))
    {
        let host = Node::new("", "");
        fs::create_dir(host.path("state")).unwrap();
        let file = host.path("state").join(name);
        let packed = fs::File::open(folder.join(format!("{name}.gz"))).unwrap();
        std::io::copy(
            &mut flate2::read::GzDecoder::new(packed),
            &mut fs::File::create(&file).unwrap(),
        )
        .unwrap();

        let mut settings = "node = 'dgx1'\ncluster = 'rig'\nprivate_data = false\n\
            retention = {samples = '36500d', quarter_hours = '36500d'}\n"
            .to_owned();
        let server = (name == "postgres.sql").then(|| Postgres::up(&[]));
        if let Some(server) = &server {
            succeed(
                Command::new("psql")
                    .args(["-v", "ON_ERROR_STOP=1", &server.url(), "-f"])
                    .arg(&file),
            );
            settings += &format!("collector.database = {:?}\n", server.url());
        }
        if server.is_none() {
            let before = fs::read(&file).unwrap();
            assert_answers(&host, &folder.join(name).with_extension("json"), &file);
            assert!(fs::read(&file).unwrap() == before, "reading {name} has changed it");
        }
        // Only a service brings a store up to date.
        let (service, answers, own) = if name == "sgpu.db" {
            host.configure(&settings);
            (host.start(), "sgpu.json", file)
        } else {
            write_secret(&host.path("key"), &"k".repeat(32));
            host.configure(&format!(
                "{settings}collector.listen = '127.0.0.1:0'\ncollector.key_file = {:?}",
                host.path("key")
            ));
            let collector = Service::start(&mut host.command(&["collector"]), host.path("log"));
            wait_until("the collector", || collector.log().contains("answering at"));
            host.sgpu(&["admin", "backup", host.path("copy.db").to_str().unwrap()]).ok();
            (collector, "collector.json", host.path("copy.db"))
        };
        host.sgpu(&["admin", "check"]).ok();
        assert_answers(&host, &folder.join(answers), &own);
        assert_eq!(service.stop(Signal::SIGTERM), Some(0));
    }
}
