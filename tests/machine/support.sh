#!/usr/bin/env bash
# What the checks of tests/booted share. They all run in the machine, as root, under `set -e`.

export NVML_STANDIN_STATE=/run/gpus/state DEBIAN_FRONTEND=noninteractive SYSTEMD_PAGER=
# Long enough for a loaded host: no check measures how long anything takes.
patience_seconds=${SGPU_TEST_PATIENCE:-300}

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

wait_until() { # COMMAND...
    local deadline=$((SECONDS + patience_seconds)) output
    until output=$("$@" 2>&1); do
        ((SECONDS < deadline)) || fail "gave up waiting for: $*"$'\n'"$output"
        sleep 1
    done
    echo "$output" >&2
}

says() { # TEXT WORDS...
    local words
    for words in "${@:2}"; do
        [[ $1 == *"$words"* ]] || fail "\"$words\" is not in:"$'\n'"$1"
    done
}

equal() { # FOUND EXPECTED
    [[ $1 == "$2" ]] || fail "expected \"$2\", and found \"$1\""
}

prints() { # EXPECTED COMMAND...
    equal "$("${@:2}")" "$1"
}

# Prints the code blocks of one language that lie between a heading and the next.
blocks_of() { # PAGE HEADING LANGUAGE
    awk -v heading="$2" -v opening="\`\`\`$3" '
        /^```/ { is_wanted = !is_code && is_in_section && $0 == opening; is_code = !is_code; next }
        !is_code && /^#/ { is_in_section = $0 == heading }
        is_wanted' "/share/docs/$1" | grep . || fail "$1 has no $3 block under \"$2\""
}

# Runs a section's commands as they stand, in the folder that holds the packages.
follow() { # PAGE HEADING
    local commands
    commands=$(blocks_of "$1" "$2" sh)
    (cd /share/packages && bash -ec "source /share/checks/support.sh; set -v
$commands")
}

configure() { # LINE...
    printf '%s\n' "$@" >/etc/sgpu/sgpu.toml
}

as() { # USER COMMAND...
    (cd "/home/$1" && runuser -u "$1" -- "${@:2}")
}

# Prints the job's id.
submit() { # USER SCRIPT FLAG...
    as "$1" sbatch --parsable --wrap "$2" "${@:3}"
}

slurm_state() { # JOB
    squeue --noheader --states=all --jobs="$1" --format=%T
}

# True if sgpu's newest run of the job passes a test in jq's language.
run_is() { # JOB TEST
    sgpu job "$1" --json | jq --compact-output --exit-status ".runs[-1] | del(.devices), ($2)"
}

# Prints the id of a job that ran, and that sgpu has recorded.
run_job() { # USER FLAG...
    local job
    job=$(submit "$1" 'gpu-work 3 50' --gres=gpu:1 "${@:2}")
    wait_until run_is "$job" '.state == "COMPLETED"'
    echo "$job"
}

no_node_has_drained() {
    wait_until prints idle sinfo --noheader --format=%T
    if grep -i 'drain' /var/log/slurm/slurmctld.log; then fail "Slurm has drained the node"; fi
}

property() { # UNIT NAME
    systemctl show --value --property="$2" "$1"
}

# The unit's lines since it last started, each as "PRIORITY MESSAGE".
log_of() { # UNIT
    journalctl --output=json "_SYSTEMD_INVOCATION_ID=$(property "$1" InvocationID)" | jq -r '"\(.PRIORITY) \(.MESSAGE)"'
}

has_logged() { # UNIT PATTERN
    grep -E "$2" <(log_of "$1") || fail "nothing matches \"$2\" in:"$'\n'"$(log_of "$1")"
}

has_mail() { # MAILBOX WORDS
    grep -F "$2" "$1"
}

# The doctor's verdict and words on one thing.
doctor_on() { # CHECK FLAG...
    { sgpu doctor --json "${@:2}" || true; } | jq -r --arg check "$1" '.checks[] | select(.check == $check) | "\(.status): \(.detail)"'
}
