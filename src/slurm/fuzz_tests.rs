//! Feeds mutated Slurm text to the parsers, which must not panic.

use super::conf::SlurmConf;
use super::dump::{DumpReader, DumpRow};
use super::{gres, hook_config, hostlist, text};
use crate::accounting::spread;
use crate::fuzz::{cases, mutate, mutate_text};
use crate::model::Zone;
use crate::model::import::Import;

#[test]
fn values() {
    let seeds = [
        "gpu:a100:4(S:0,1),shard:h100:2(-/0,2/4)",
        "gpu:tesla:3(IDX:0,2-3)",
        "gres/gpu=3,gres/gpu:1g.10gb=2",
        "r[1-2]n[08-11],a",
        "7-15:37:35",
        "35:45.828",
        "62.50G",
        "5000Mc",
        "1798000000",
        "3:0",
    ];
    mutate_text(&seeds, |word| {
        let list = gres::parse(word);
        let _ = (
            gres::total(&list, "gpu"),
            gres::allocated(&list, "gpu"),
            list.iter().map(gres::Gres::indices).count(),
        );
        let _ = hostlist::expand(word).map(|names| hostlist::compress(&names));
        let _ = (
            text::instant(word),
            text::duration(word),
            text::memory(word),
            text::count(word),
            text::exit_code(word),
        );
        let _ = (text::memory_from_flag(word), text::time_from_flag(word));
    });
}

#[test]
fn a_size_that_is_absurdly_large_is_unknown() {
    assert_eq!(["9223372036854775807", "1e308G", "NaN"].map(text::memory), [None; 3]);
}

#[test]
fn dumps() {
    let rows = "JobID|JobName|State|Start|End|ElapsedRaw|Timelimit|NodeList|AllocTRES\n\
        4_1|a|FAILED|2026-03-02T10:00:00|2026-03-02T11:00:00|3600|1-00:00:00|n[1,3]|\
        cpu=2,mem=4G,gres/gpu=3,gres/gpu:a40=2\n\
        5|\"b\"|RUNNING|1798000000|Unknown|60|10|n1|gres/mps=30\n";
    mutate(&[rows.to_owned(), rows.replace('|', ",")], read_dump);
}

#[test]
fn fixed_width_dumps() {
    mutate(&[cases("sacct/*/*.txt"), cases("slurm/*/sacct-fixed.txt")].concat(), read_dump);
}

#[test]
fn json_dumps() {
    // Without its indentation, more of a dump's damage hits a value.
    let compact = |dump: &Vec<u8>| {
        serde_json::from_slice::<serde_json::Value>(dump).unwrap().to_string().into_bytes()
    };
    mutate(&cases("sacct/*/jobs.json").iter().map(compact).collect::<Vec<_>>(), read_dump);
}

fn read_dump(bytes: &[u8]) {
    let mut reader = DumpReader::new(Zone::named("Europe/Oslo").unwrap(), SlurmConf::default());
    let _ = reader.read(bytes, |_, row| {
        if let DumpRow::Run(run) = row {
            let Import { gpus, span, .. } = run.import;
            assert!(gpus.iter().all(|gpus| spread::part(gpus, span, span).allocated.0 >= 0));
        }
        Ok(())
    });
    reader.warnings();
}

#[test]
fn config_files() {
    let folder = tempfile::tempdir().unwrap();
    let seed = "ClusterName=a\nProlog=/p\nDefMemPerCPU=9\n\
        NodeName=n[1-2] Gres=gpu:h:2,shard:8 \\\n Reason=\"a b\"\n\
        Name=gpu Type=h File=/dev/nvidia[0-1]\nName=shard Count=8 File=/dev/nvidia0\n";
    mutate(&[seed], |bytes| {
        let path = folder.path().join("slurm.conf");
        std::fs::write(&path, bytes).unwrap();
        std::fs::write(path.with_file_name("gres.conf"), bytes).unwrap();
        let _ = SlurmConf::load(&path).map(|conf| {
            (conf.gres("n1", None).units(), conf.node_of_host("n2"), conf.default_memory(64, 8))
        });
        for version in [(22, 5), (24, 11)] {
            let target = hook_config::SetupTarget {
                version,
                ships_scripts: false,
                program_folder: folder.path(),
            };
            let _ = hook_config::plan(&path, &target);
        }
    });
}
