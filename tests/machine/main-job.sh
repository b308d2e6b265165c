#!/usr/bin/env bash
# From the install page to a weekly report, and a power cut.

the_site_runs_slurm_24_11_on_cgroup_v2() {
    /share/machine-site
    says "$(sinfo --version)" 24.11
    prints cgroup2fs stat --file-system --format=%T /sys/fs/cgroup
    no_node_has_drained
}

the_install_page_works_word_for_word() {
    follow install.md '# Install'
}

the_queue_shows_the_jobs_of_two_users() {
    local of_alice of_bob
    of_alice=$(submit alice 'gpu-work 3600 80 & until [ -e /run/finish ]; do sleep 1; done' --gres=gpu:2 --job-name=train)
    of_bob=$(submit bob 'gpu-work 3600 20 & until [ -e /run/finish ]; do sleep 1; done' --gres=gpu:1 --job-name=probe)
    wait_until run_is "$of_alice" '.gpus == 2 and .busy_gpu_seconds > 20'
    wait_until run_is "$of_bob" '.gpus == 1 and .busy_gpu_seconds > 2'
    as alice sgpu -a | tee /tmp/queue
    grep -E "^ *$of_alice  *train *alice" /tmp/queue
    grep -E "^ *$of_bob  *probe *bob" /tmp/queue
    prints '[["alice",2],["bob",1]]' jq -c '[.jobs[] | [.user, .gpus]] | sort' <(as alice sgpu -a --json)
    says "$(doctor_on gpu_map)" 'ok: '
    touch /run/finish
    wait_until run_is "$of_alice" '.state == "COMPLETED"'
    wait_until run_is "$of_bob" '.state == "COMPLETED"'
    prints 4 grep -cE "^(prolog|epilog) ($of_alice|$of_bob) " /var/log/site-hooks
}

the_history_of_one_user_has_only_her_jobs() {
    says "$(sgpu history --user alice | tee /dev/stderr)" train COMPLETED
    sgpu history --user alice --json | jq --exit-status '.jobs | ., (length == 1 and (.[0] |
        .user == "alice" and .gpus == 2 and .utilization_percent > 0 and .utilization_percent <= 80.5))'
}

# Four processes share 150 MiB, so their sizes add up to 600. Four others are outside the job's cgroup.
peak_ram_is_the_cgroups_own_figure() {
    local job pid
    cat >/home/bob/share-memory <<'END'
for _ in 1 2 3 4; do sleep 3600 & echo $! >>outsiders; done
until [ -e /run/moved ]; do sleep 1; done
perl -e '$memory = "x"; $memory x= 150 << 20; fork; fork; sleep 20; 1 while wait > 0'
xargs kill <outsiders
END
    job=$(submit bob 'sh share-memory' --gres=gpu:1 --mem=1G)
    wait_until prints 4 grep -c . /home/bob/outsiders
    mkdir /sys/fs/cgroup/outside
    while read -r pid; do echo "$pid" >/sys/fs/cgroup/outside/cgroup.procs; done </home/bob/outsiders
    touch /run/moved
    wait_until run_is "$job" '.state == "COMPLETED"'
    run_is "$job" '.ram_peak_mib >= 150 and .ram_peak_mib < 300 and .cpu_seconds > 0'
}

peak_ram_includes_a_spike_between_polls() {
    local job
    job=$(submit bob "perl -e 'vec(\$memory, 350 << 20, 8) = 1; undef \$memory; sleep 1 until -e q(/run/seen)'" --gres=gpu:1 --mem=1G)
    wait_until run_is "$job" '.ram_peak_mib >= 300 and .ram_peak_mib < 400'
    touch /run/seen
    wait_until run_is "$job" '.state == "COMPLETED"'
}

a_gpu_can_be_reset_as_the_page_says() {
    if nvidia-smi --gpu-reset; then fail "the daemon did not have the driver open"; fi
    follow install.md '## A GPU reset or a MIG change'
}

a_weekly_report_can_be_asked_for() {
    configure '[report]' 'mail_to = "alice@localhost"' 'folder = "/home/alice/reports"' 'schedule = "20 0 * * mon"'
    systemctl restart sgpu
}

# The machine was off from late on Sunday until after the report was due on Monday. That is less than
# an hour: after a longer time, sgpu would doubt the clock and hold the report back for 10 minutes.
the_weekly_report_arrives_through_exim() {
    # The jobs that the power cut will meet.
    no_node_has_drained
    submit alice 'gpu-work 3600 60' --gres=gpu:4 --job-name=cut --no-requeue >/root/cut-job
    run_job bob
    wait_until has_mail /var/mail/alice 'Subject: GPU'
    says "$(cat /var/mail/alice)" '(Exim ' text/html text/csv
    prints 0 exim4 -bpc
}

the_report_is_saved_in_a_home_and_has_both_users() {
    cat /home/alice/reports/*.txt
    grep -w alice /home/alice/reports/*.csv
    grep -w bob /home/alice/reports/*.csv
}

a_job_is_running_when_the_power_fails() {
    wait_until run_is "$(</root/cut-job)" '.state == "RUNNING" and .busy_gpu_seconds > 20'
    # Slurm's own log and state must outlast the cut, to be compared with. sgpu's files get no such help.
    wait_until grep -qa cut /var/lib/slurm/slurmctld/job_state
    sync /var/log/slurm/* /var/log/slurm /var/mail/alice
}

# Prints Slurm's own log of ended jobs as JSON. Without slurmdbd it has no GPUs, so those come from what
# Slurm told the site's Epilog. Each job gets the least and the most GPU-seconds that agree with it:
# - sgpu takes a hook's time only within 2 s of Slurm's, which is rounded down. So however slow the
#   machine is, a run's start and its end may each differ by 3 s.
# - A job that Slurm killed keeps its GPUs until its Epilog.
slurm_log() {
    jq --null-input --rawfile ended /var/log/slurm/jobcomp --rawfile hooks /var/log/site-hooks '
        def seconds: . + "Z" | fromdate;
        [$ended | splits("\n") | select(. != "") |
            ([splits(" ") | capture("(?<key>[^=]+)=(?<value>.*)")] | from_entries) as $job |
            ($hooks | capture("epilog \($job.JobId) (?<at>[0-9]+) (?<gpus>[0-9,]+)")) as $epilog |
            ($epilog.gpus | split(",") | length) as $gpus |
            ($job.StartTime | seconds) as $start | ($job.EndTime | seconds) as $end |
            (if $job.JobState == "COMPLETED" then $end else $epilog.at | tonumber end) as $latest |
            {job: $job.JobId, user: ($job.UserId | sub("\\(.*"; "")), state: $job.JobState, $gpus,
             least: (($end - $start - 6) * $gpus), most: (($latest - $start + 6) * $gpus)}] | sort_by(.job)'
}

totals_agree() {
    jq --null-input --compact-output --exit-status --argjson slurm "$(slurm_log)" \
        --argjson history "$(sgpu history -a --json)" --argjson report "$(sgpu report --since now-2days --json)" '
        def names: map({job, user, state, gpus});
        def within($least; $most): . >= $least and . <= $most;
        ($history.jobs | map({job: .job_id, user, state, gpus, gpu_seconds}) | sort_by(.job)) as $sgpu |
        $slurm, $sgpu, $report.total.gpu_seconds,
        (($sgpu | names) == ($slurm | names)
            and ([$sgpu, $slurm] | transpose | all(.[1] as $job | .[0].gpu_seconds | within($job.least; $job.most)))
            and ($report.total.gpu_seconds | within($slurm | map(.least) | add; $slurm | map(.most) | add)))'
}

after_the_power_cut_the_totals_agree_with_slurms_log() {
    local cut
    cut=$(</root/cut-job)
    # The controller lost its power too, and takes the job for running until it next asks the node.
    wait_until sinfo
    scancel --quiet "$cut"
    wait_until grep "^JobId=$cut " /var/log/slurm/jobcomp
    run_job alice
    wait_until totals_agree
    totals_agree
    # Nothing was read while the machine was off.
    run_is "$cut" '.busy_gpu_seconds > 0 and .unmeasured_gpu_seconds > 0'
    sgpu admin check
}

after_the_power_cut_no_node_has_drained_and_no_report_is_repeated() {
    no_node_has_drained
    prints 1 grep -c '^Subject: GPU' /var/mail/alice
}
