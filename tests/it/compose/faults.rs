//! Tests files that are invalid, that expand without limit, or that hold secrets.

use super::*;

#[test]
fn an_error_names_its_file_line_and_service() {
    let base = "services:\n  b:\n    image: vllm/vllm-openai\n    gpus: all\n    \
        command:\n      - m\n      - -tp=x\n";
    for (text, words) in [
        (
            "services:\n  a:\n    image: x\n  b:\n    image: x\n   ports: []\n",
            ["compose.yaml, line 6, service b:", "not valid YAML"],
        ),
        ("services:\n  a:\n    image: x\n    image: y\n", ["line 4, service a:", "duplicate"]),
        ("services:\n  a:\n    <<: *absent\n", ["line 3, service a:", "anchor"]),
        (
            "x-a: &a\n  image: ${TAG:?pick one}\nservices:\n  a: *a\n",
            ["line 2, service a:", "TAG needs a value (pick one)"],
        ),
        (
            "services:\n  a:\n    extends: {file: lib/base.yaml, service: b}\n",
            ["lib/base.yaml, line 7, service a:", "-tp"],
        ),
        (
            "services:\n  a:\n    extends: {file: lib/base.yaml, service: c}\n",
            ["line 3, service a:", "no service of lib/base.yaml"],
        ),
        ("services:\n  a: {extends: b}\n  b: {extends: a}\n", ["line 2, service a:", "cycle"]),
        (
            "services:\n  a:\n    extends: {file: ./compose.yaml, service: a}\n",
            ["line 3, service a:", "cycle"],
        ),
        ("include: [lib/loop.yaml]", ["lib/loop.yaml, line 2:", "cycle"]),
        ("\ninclude: [absent.yaml]", ["compose.yaml, line 2:", "cannot read absent.yaml"]),
        ("services:\n  a: text\n", ["line 2, service a:", "mapping"]),
        ("just text", ["line 1:", "mapping"]),
        ("", ["compose.yaml", "no `services`"]),
    ] {
        let files = [
            ("compose.yaml", text),
            ("lib/base.yaml", base),
            ("lib/loop.yaml", "include:\n- ../compose.yaml"),
        ];
        compose(&project(&files), "").fails(1, &words);
    }
    compose(&project(&[]), "").fails(1, &["no compose.yaml", "sgpu compose FILE"]);
    compose(&project(&[]), "absent.yaml").fails(1, &["cannot read absent.yaml"]);
}

#[test]
fn input_that_expands_without_limit_is_refused() {
    let steps =
        |line: fn(usize, usize) -> String| (1..40).map(|n| line(n, n - 1)).collect::<String>();
    let aliases =
        format!("x-0: &a0 [a]\n{}", steps(|n, m| format!("x-{n}: &a{n} [*a{m}, *a{m}]\n")));
    let doubling = format!("A0=aa\n{}", steps(|n, m| format!("A{n}=$A{m}$A{m}\n")));
    let script = format!(
        "services: {{s: {{{VLLM}, gpus: all, command: [sh, -c, 'A=a; {}']}}}}",
        "A=$$A$$A; ".repeat(40)
    );
    for (file, dotenv, limit) in [
        (aliases.as_str(), "", "50000 values"),
        (&format!("a: {}{}", "[".repeat(100), "]".repeat(100)), "", "64 levels"),
        (&"#".repeat(2 << 20), "", "larger than 1024 KiB"),
        ("", &doubling, "larger than 1 MiB"),
        (&script, "", "larger than 1 MiB"),
        ("services: {s: {env_file: /dev/zero}}", "", "larger than 1024 KiB"),
        ("include: [39.yaml]", "", "limit of 32 MiB"),
    ] {
        let node = project(&[("compose.yaml", file), (".env", dotenv), ("0.yaml", "")]);
        for n in 1..40 {
            fs::write(
                node.path(&format!("{n}.yaml")),
                format!("include: [{0}.yaml, {0}.yaml]", n - 1),
            )
            .unwrap();
        }
        compose(&node, "").fails(1, &[limit]);
    }

    let many = (0..200).map(|n| format!("  s{n}: *s\n")).collect::<String>();
    let file = format!(
        "x-s: &s {{{VLLM}, gpus: all, command: --gpu-memory-utilization 0.005}}\nservices:\n{many}"
    );
    let plan = compose(&project(&[("compose.yaml", &file)]), "--json").json();
    assert_eq!(
        (&plan["total"]["services"], &plan["gpus"][0]["status"]),
        (&json!(200), &json!("high"))
    );
}

#[test]
fn no_variables_value_is_printed() {
    for keys in [
        "gpus: all, command: --api-key $KEY --gpu-memory-utilization 0.5, env_file: .env",
        "gpus: all, command: --gpu-memory-utilization $UNSET $KEY",
        "gpus: all, command: -tp $KEY",
        "gpus: all, command: $KEY '",
        "gpus: all, environment: [CUDA_VISIBLE_DEVICES=$KEY]",
        "gpus: all, env_file: broken.env",
        "gpus: all, env_file: $KEY",
        "gpus: [device_ids: [$KEY]]",
        "gpus: [count: $KEY]",
        "gpus: $KEY",
        "scale: $KEY",
        "extends: $KEY",
        "extends: {file: $KEY, service: a}",
        "extends: {file: .env, service: a}",
        "command: '${UNSET:?$KEY}'",
    ] {
        let file = format!("services: {{s: {{image: 'vllm/vllm-openai:$KEY', {keys}}}}}");
        let node = project(&[
            ("compose.yaml", &file),
            (".env", "KEY=hunter2"),
            ("broken.env", "KEY hunter2"),
        ]);
        let ran = compose(&node, "--json");
        let printed = ran.out + &ran.err;
        assert!(
            !printed.contains("hunter2") && (ran.code == Some(0) || printed.contains("line 1")),
            "{keys}: {printed}"
        );
    }
}
