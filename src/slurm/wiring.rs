//! The lines that put sgpu's hook into slurm.conf, and the scripts that they name. A line of the
//! site's is only ever commented out under a mark, so that all of it can be undone.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::conf::{self, Conf};

const BEGIN: &str = "# Begin of `sgpu setup`. Undo it with `sgpu setup --undo --apply`.\n";
const END: &str = "# End of `sgpu setup`.\n";
const MARK: &str = "#sgpu setup# ";
pub const HOOKS: [&str; 2] = ["Prolog", "Epilog"];
/// From this release on, every Prolog line runs. Before it, only the last does.
const ALL_LINES_RUN: (u32, u32) = (24, 5);

/// A file as it is to be.
pub struct Wanted {
    pub path: PathBuf,
    pub text: String,
    pub is_program: bool,
}

/// The comment repeats the value, so that one which the site has changed since can be told.
fn flags_line(flags: &str) -> String {
    format!("PrologFlags={flags} {MARK}{flags}")
}

/// By line, since a site may have edited or re-saved the rest of the block.
fn is_ours(line: &str) -> bool {
    let line = line.trim();
    let names_script = |kind: &&str| {
        line.starts_with(&format!("{kind}=")) && line.ends_with(&format!("/{}", script_name(kind)))
    };
    [BEGIN, END].iter().any(|mark| mark.trim() == line)
        || HOOKS.iter().any(names_script)
        || line.rsplit_once(MARK).is_some_and(|(_, flags)| line == flags_line(flags))
}

fn script_name(kind: &str) -> String {
    format!("sgpu-{}", kind.to_lowercase())
}

/// A config file's text without what setup did to it.
pub fn unwired(text: &str) -> String {
    let others = text.split_inclusive('\n').filter(|line| !is_ours(line));
    others.map(|line| line.strip_prefix(MARK).unwrap_or(line)).collect()
}

/// True for a script, or a pattern for several, that has the hook in it.
pub fn calls_sgpu(pattern: &Path) -> bool {
    let is_call = |line: &str| {
        !line.trim_start().starts_with('#')
            && (line.contains("sgpu-hook") || line.contains("sgpu hook"))
    };
    programs(pattern).iter().any(|path| {
        crate::config::read_text(path, 1 << 20).is_ok_and(|text| text.lines().any(is_call))
    })
}

/// The files that a Prolog or an Epilog line names.
pub fn programs(pattern: &Path) -> Vec<PathBuf> {
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}

/// `own` is the site's, which runs as Slurm would run it: a pattern in reverse order, up to the first failure.
fn script(kind: &str, folder: &Path, own: Option<&Path>) -> String {
    let word = kind.to_lowercase();
    let quoted = |text: &str| shell_words::quote(text).into_owned();
    let ending = own.map(Path::to_string_lossy).map_or("exit 0".to_owned(), |own| {
        if !own.contains(['*', '?', '[']) {
            return format!("exec {}", quoted(&own));
        }
        format!("IFS='' pattern={}\nset --\nfor program in $pattern; do set -- \"$program\" \"$@\"; done\nfor program; do \"$program\" || exit; done", quoted(&own))
    });
    format!(
        "#!/bin/sh\n\
         # Slurm's {kind}, which `sgpu setup` overwrites. Slurm drains the node if this file is missing.\n\
         # Whatever becomes of sgpu, its line ends within a second and fails nothing.\n\
         (PATH=/usr/bin:/bin; export PATH; timeout --signal=KILL 0.8 env PATH={}:/usr/local/bin:$PATH sgpu hook {word}) </dev/null >/dev/null 2>&1\n\
         {ending}\n",
        quoted(&folder.to_string_lossy())
    )
}

/// The scripts, then the config files. `folder` is where `sgpu` is.
pub fn plan(path: &Path, version: (u32, u32), folder: &Path) -> Result<Vec<Wanted>> {
    let conf = Conf::load_with(path, unwired)?;
    let (mut wanted, mut lines, mut replaced) = (Vec::new(), String::new(), Vec::new());
    for kind in HOOKS {
        let own: Vec<PathBuf> =
            conf.values(kind).map(|value| path.with_file_name("").join(value)).collect();
        let chained = own.last().filter(|_| version < ALL_LINES_RUN).cloned();
        let running = if version < ALL_LINES_RUN { chained.as_slice() } else { &own };
        if running.iter().any(|pattern| calls_sgpu(pattern)) {
            continue;
        }
        // Configless nodes have such a script in a folder of their own.
        ensure!(
            chained.is_none() || conf.values(kind).last().is_some_and(|own| own.starts_with('/')),
            "the {kind} has a relative path: give its whole path, or add the hook by hand"
        );
        let file = path.with_file_name(script_name(kind));
        let is_caught = |pattern: &PathBuf| {
            glob::Pattern::new(&pattern.to_string_lossy())
                .is_ok_and(|pattern| pattern.matches_path(&file))
        };
        ensure!(
            !running.iter().any(is_caught),
            "the {kind} pattern would match {} too: add the hook by hand",
            file.display()
        );
        lines += &format!("{kind}={}\n", file.display());
        replaced.extend(chained.is_some().then_some(kind));
        wanted.push(Wanted {
            text: script(kind, folder, chained.as_deref()),
            path: file,
            is_program: true,
        });
    }
    let flags = conf.values("PrologFlags").last();
    let starts_early = |flags: &str| {
        flags
            .to_lowercase()
            .split(',')
            .any(|flag| ["alloc", "contain", "runinjob", "x11"].contains(&flag))
    };
    if !flags.is_some_and(starts_early) {
        let flags = flags.map_or("Alloc".to_owned(), |flags| format!("{flags},Alloc"));
        lines += &(flags_line(&flags) + "\n");
        replaced.push("PrologFlags");
    }

    for file in conf.files() {
        let is_replaced = |line: &str| replaced.iter().any(|key| conf::sets_only(line, key));
        let mut text: String = unwired(&read(file)?)
            .split_inclusive('\n')
            .map(|line| format!("{}{line}", if is_replaced(line) { MARK } else { "" }))
            .collect();
        if file == path && !lines.is_empty() {
            text = format!(
                "{text}{}{BEGIN}{lines}{END}",
                if text.ends_with('\n') { "" } else { "\n" }
            );
        }
        wanted.push(Wanted { path: file.clone(), text, is_program: false });
    }
    Ok(wanted)
}

/// The scripts stay, since Slurm goes on calling them until it is reconfigured.
pub fn undo(path: &Path) -> Result<Vec<Wanted>> {
    let restored = |file: &PathBuf| {
        Ok(Wanted { path: file.clone(), text: unwired(&read(file)?), is_program: false })
    };
    Conf::load_with(path, unwired)?.files().iter().map(restored).collect()
}

/// Strictly, since it is to be written back.
fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8: add the hook by hand", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sites_hooks_go_on_running_and_all_of_it_can_be_undone() {
        let site = "ClusterName=a\r\nprolog = /old\ninclude more.conf\nEpilog=/e.d/* KillWait=5\n";
        for (version, added, marked) in [((22, 5), "exec /new\n", 2), ((24, 5), "exit 0\n", 1)] {
            let folder = tempfile::tempdir().unwrap();
            let [main, more] = ["slurm.conf", "more.conf"].map(|name| folder.path().join(name));
            std::fs::write(&main, site).unwrap();
            std::fs::write(&more, "Prolog=/new # ours\nPrologFlags=Serial\n").unwrap();
            let apply = |wanted: Vec<Wanted>| {
                wanted
                    .into_iter()
                    .map(|file| (std::fs::write(file.path, &file.text).unwrap(), file.text).1)
                    .collect::<Vec<_>>()
            };

            let texts = apply(plan(&main, version, "/opt/my bin".as_ref()).unwrap());
            assert!(
                texts[0].contains("PATH='/opt/my bin':") && texts[0].ends_with(added),
                "{}",
                texts[0]
            );
            assert!(
                texts[2].contains("\nEpilog=/e.d/* KillWait=5\n")
                    && texts[2].ends_with(&format!("{}\n{END}", flags_line("Serial,Alloc")))
            );
            assert_eq!(texts[3].matches(MARK).count(), marked);
            assert_eq!(apply(plan(&main, version, "/opt/my bin".as_ref()).unwrap()), texts);
            assert_eq!(
                apply(undo(&main).unwrap()),
                [site, "Prolog=/new # ours\nPrologFlags=Serial\n"]
            );
        }
    }

    #[test]
    fn what_the_site_has_changed_in_the_block_stays_and_the_rest_goes() {
        let block = format!("{BEGIN}Prolog=/etc/sgpu-prolog\n{}\n{END}", flags_line("Alloc"));
        assert_eq!(unwired(&block.replace('\n', "\r\n")), "");
        let edited = block.replace("=Alloc", "=X11").replace("Prolog=", "KillWait=5\nProlog=");
        assert_eq!(unwired(&edited), format!("KillWait=5\nPrologFlags=X11 {MARK}Alloc\n"));
    }
}
