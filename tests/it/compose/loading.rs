//! Tests how files are found and merged. With the feature `rig`, the real Compose must agree.

use super::*;

/// A service that takes its GPU and share from its environment.
const BASE: &str = r#"services:
  a:
    image: vllm/vllm-openai:v0.11.0
    runtime: nvidia
    entrypoint: [sh, -c]
    command: ['exec vllm serve m --gpu-memory-utilization "$$SHARE"']
    environment:
      - NVIDIA_VISIBLE_DEVICES=${GPU:-0}
      - SHARE=${SHARE:-0.1}
"#;

/// The folder to start in, the files, and their plan.
const PROJECTS: &[(&str, Files, &str)] = &[
    (
        "",
        &[
            ("compose.yaml", BASE),
            (".env", "A='1' GPU=2"),
            (
                "compose.override.yaml",
                "services:\n  a:\n    environment:\n      NVIDIA_VISIBLE_DEVICES: !reset null\n",
            ),
        ],
        "2: a 0.1",
    ),
    ("", &[("docker-compose.yml", BASE), ("docker-compose.yaml", "broken")], "0: a 0.1"),
    (
        "",
        &[
            ("compose.yaml", BASE),
            (
                ".env",
                "SHARE=0.2 # note\n\n  export ONE = '1'\nKEY=\"two\nGPU=lines\"\n\
                 GPU: \"${NONE:-$ONE}\"\n",
            ),
        ],
        "1: a 0.2",
    ),
    (
        "deep/down",
        &[
            ("compose.yml", BASE),
            ("compose.override.yaml", "services:\n  a:\n    scale: 2\n"),
            (".env", "GPU=1\nSHARE=0.2\n"),
            ("deep/down/.env", "GPU=2\n"),
        ],
        "2: a 0.4",
    ),
    (
        "",
        &[
            (".env", "COMPOSE_FILE=x/one.yaml:two.yaml\nCOMPOSE_PROFILES=p,q\n"),
            ("x/one.yaml", BASE),
            ("x/.env", "GPU=3\n"),
            ("x/share.env", "SHARE=0.3\nNVIDIA_VISIBLE_DEVICES=5\n"),
            (
                "two.yaml",
                "services:\n  a:\n    profiles: [q]\n    env_file: share.env\n    \
                 environment: !override\n      NVIDIA_VISIBLE_DEVICES: $GPU\n",
            ),
            ("compose.override.yaml", "broken"),
        ],
        "3: a 0.3",
    ),
    (
        "",
        &[
            ("lib/base.yaml", BASE),
            (
                "lib/mid.yaml",
                "services:\n  m:\n    extends: {file: base.yaml, service: a}\n    \
                 env_file: [m.env, {path: absent, required: false}]\n    \
                 environment: !override\n      NVIDIA_VISIBLE_DEVICES: 0\n",
            ),
            ("lib/m.env", "SHARE=0.25\n"),
            (".env", "SHARE=0.35\n"),
            (
                "compose.yaml",
                "services:\n  b:\n    extends: {file: lib/mid.yaml, service: m}\n  c:\n    \
                 extends: b\n    environment: [SHARE, NVIDIA_VISIBLE_DEVICES=1]\n  d:\n    \
                 extends: c\n    profiles: [later]\n",
            ),
        ],
        "0: b 0.25; 1: c 0.35",
    ),
    (
        "",
        &[
            ("compose.yaml", "include:\n  - in/compose.yaml\n"),
            (".env", "GPU=4\n"),
            ("in/compose.yaml", "include:\n  - path: ../base.yaml\n    env_file: own.env\n"),
            ("in/own.env", "GPU=5\nSHARE=0.45\n"),
            ("base.yaml", BASE),
        ],
        "4: a 0.45",
    ),
    (
        "",
        &[
            (
                "compose.yaml",
                r#"x-0: &image {image: "vllm/vllm-openai:v0.11.0", restart: no, scale: 3}
x-1: &on-one
  <<: *image
  scale: 1
  deploy: {resources: {reservations: {devices: [{capabilities: [gpu], device_ids: ["1"]}]}}}
services:
  reset: {<<: *on-one, command: --gpu-memory-utilization 0.1}
  gone: {<<: *on-one}
  a:
    <<: [*on-one, *image]
    entrypoint: vllm serve "a model"
    command: >-
      --gpu-memory-utilization ${NONE:+0.1}${NONE-0.2}
      && true --gpu-memory-utilization 0.9
---
services:
  reset:
    command: null
"#,
            ),
            (
                "compose.override.yml",
                r#"services:
  gone: !reset null
  reset:
    deploy: {resources: {reservations: {devices: !override [{capabilities: [gpu], count: 1}]}}}
"#,
            ),
        ],
        "0: reset 0.9; 1: a 0.2",
    ),
];

fn notepad(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).into()
}

fn powershell(text: &str) -> Vec<u8> {
    let text = String::from_utf8(notepad(text)).unwrap();
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn projects_load_the_same_however_they_were_saved() {
    for (folder, files, expected) in PROJECTS {
        let node = project(&[]);
        for save in [|text: &str| text.into(), notepad, powershell] {
            write(&node, files, save);
            let plan = compose_in(&node, &node.path(folder), "--json").json();
            assert_eq!(shares(&plan), *expected);
        }
    }
}

#[test]
fn flags_and_the_environment_beat_the_files() {
    let node = project(&[
        ("compose.yaml", BASE),
        ("compose.override.yaml", "services: {a: {scale: 2, profiles: [p]}}"),
        (".env", "GPU=1\nCOMPOSE_PROFILES=p"),
        ("other.env", "GPU=2"),
    ]);
    for (arguments, (name, value), expected) in [
        ("", ("GPU", "3"), "3: a 0.2"),
        ("", ("COMPOSE_PROFILES", "q"), ""),
        ("", ("COMPOSE_PROFILES", "*"), "1: a 0.2"),
        ("", ("COMPOSE_FILE", "compose.yaml"), "1: a 0.1"),
        ("compose.yaml", ("COMPOSE_FILE", "absent"), "1: a 0.1"),
        ("compose.yaml", ("COMPOSE_DISABLE_ENV_FILE", "1"), "0: a 0.1"),
        ("compose.yaml", ("COMPOSE_ENV_FILES", "other.env"), "2: a 0.1"),
        ("compose.yaml compose.override.yaml", ("SHARE", "0.3"), "1: a 0.6"),
        ("--env-file other.env --profile p", ("COMPOSE_PROFILES", "q"), "2: a 0.2"),
    ] {
        let mut command = node.command(&["compose", "--json"]);
        command.args(arguments.split_whitespace()).env(name, value).current_dir(node.path(""));
        assert_eq!(shares(&run(&mut command).json()), expected, "{name} {arguments}");
    }
}

/// `docker compose config` prints one flat file, in which sgpu has nothing left to load or split.
#[cfg(feature = "rig")]
#[test]
fn the_real_compose_loads_the_same_projects() {
    use std::process::Command;

    let program = succeed(&mut Command::new(repo("tests/rig/compose")));
    let flattened = |folder: &Path, flags: &str| {
        let flat =
            succeed(Command::new(program.trim()).arg("config").env_clear().current_dir(folder));
        let node = project(&[("compose.yaml", &flat)]);
        shares(&compose(&node, &format!("--json --profile * {flags}")).json())
    };
    // Debian 13's Compose prefers the project's `.env` to the one in the current folder.
    let is_old =
        succeed(Command::new(program.trim()).args(["version", "--short"])).starts_with("2.2");
    for (folder, files, expected) in
        PROJECTS.iter().filter(|(folder, ..)| !is_old || folder.is_empty())
    {
        let node = project(&[]);
        for save in [|text: &str| text.into(), notepad] {
            write(&node, files, save);
            assert_eq!(flattened(&node.path(folder), ""), *expected);
        }
        // Compose refuses UTF-16 in a file of variables.
        let yaml: Vec<(&str, &str)> =
            files.iter().copied().filter(|(name, _)| name.ends_with("ml")).collect();
        write(&node, &yaml, powershell);
        assert_eq!(flattened(&node.path(folder), ""), *expected);
    }
    for (folder, flags, expected) in
        cases().iter().filter(|(.., expected)| expected["error"].is_null())
    {
        // Compose before 2.30 does not know the `gpus` key.
        if !fs::read_to_string(folder.join("compose.yaml")).unwrap().contains(" gpus:") {
            assert_eq!(flattened(folder, flags), shares(expected), "{folder:?}");
        }
    }
}
