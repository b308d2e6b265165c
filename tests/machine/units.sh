#!/usr/bin/env bash
# The two services under systemd.

services=(sgpu sgpu-collector)

has_been_fed_since() { # UNIT MICROSECONDS
    (($(property "$1" WatchdogTimestampMonotonic) > $2))
}

feeds_the_watchdog() { # UNIT
    wait_until has_been_fed_since "$1" "$(property "$1" WatchdogTimestampMonotonic)"
}

runs_anew() { # UNIT OLD_PID
    [[ $(property "$1" SubState) == running && $(property "$1" MainPID) != "$2" ]]
}

# With a restart to come, the state would be "auto-restart".
stays_failed() { # UNIT
    if systemctl restart "$1"; then fail "$1 started"; fi
    wait_until prints failed property "$1" SubState
    prints 0 property "$1" NRestarts
}

configure_cluster() {
    blocks_of cluster.md '# A cluster' toml >/etc/sgpu/sgpu.toml
}

a_state_folder_in_the_private_tmp_is_refused_with_the_cause() {
    configure 'state_dir = "/tmp/sgpu"'
    stays_failed sgpu
    wait_until has_logged sgpu '^3 .*/tmp/sgpu .*PrivateTmp.*state_dir'
}

a_report_folder_that_the_sandbox_blocks_is_named_and_the_way_out_works() {
    configure '[report]' 'folder = "/usr/local/reports"'
    systemctl restart sgpu
    wait_until has_logged sgpu '^4 .*read-only.*ReadWritePaths=/usr/local/reports'
    mkdir /usr/local/reports
    printf '[Service]\nReadWritePaths=/usr/local/reports\n' | systemctl edit --runtime --stdin sgpu
    systemctl restart sgpu
    wait_until has_logged sgpu '^6 recording into'
    if log_of sgpu | grep read-only; then fail "the folder is still refused"; fi
}

a_state_folder_in_a_home_works_and_its_deletion_needs_no_restart() {
    local pid
    configure 'state_dir = "/home/sgpu"'
    systemctl restart sgpu
    pid=$(property sgpu MainPID)
    rm -r /home/sgpu/sgpu.db /home/sgpu
    wait_until test -e /home/sgpu/sgpu.db
    wait_until sgpu history
    feeds_the_watchdog sgpu
    prints "$pid" property sgpu MainPID
    prints running property sgpu SubState
}

the_cluster_page_works_word_for_word() {
    configure_cluster
    # The doctor judges how soon the hooks came, but only of jobs since slurm.conf last changed.
    touch /etc/slurm/slurm.conf
    follow cluster.md '# A cluster'
    # As another host would: by the machine's network address, with no daemon to ask.
    printf 'socket = "/run/none"\n[collector]\nurl = "http://10.99.0.1:9410"\n' >/tmp/login.toml
    wait_until bash -c 'runuser -u bob -- sgpu history --config /tmp/login.toml --user alice | grep train'
}

a_listen_name_that_is_loopback_is_named_by_the_log_and_the_doctor() {
    configure '[collector]' 'listen = "head:9410"'
    systemctl restart sgpu-collector
    wait_until has_logged sgpu-collector '^4 no other host can connect to head:9410'
    says "$(doctor_on collector)" 'fault: ' 127.0.1.1 0.0.0.0:9410
}

a_wrong_config_shows_as_failed_with_its_cause() {
    local unit status=0
    configure '[sampling]' 'intervall = "5s"'
    for unit in "${services[@]}"; do
        stays_failed "$unit"
        wait_until has_logged "$unit" '^3 .*sgpu.toml, line 2.*intervall'
    done
    sgpu daemon || status=$?
    equal "$status" 1
    configure '[collector]' 'listen = "0.0.0.0:9410"' 'key_file = "/etc/sgpu/no-such-key"'
    for unit in "${services[@]}"; do stays_failed "$unit"; done
}

the_services_answer_as_soon_as_they_have_started() {
    configure_cluster
    systemctl stop "${services[@]}"
    prints $'notify\n\nnotify' systemctl show --value --property=Type "${services[@]}"
    systemctl start sgpu-collector
    : </dev/tcp/127.0.0.1/9410
    systemctl start sgpu
    test -S /run/sgpu/sgpu.sock
    wait_until has_logged sgpu '^6 recording into'
    wait_until has_logged sgpu-collector '^6 collecting into'
}

a_crash_restarts_each_service_and_the_nvml_child_is_not_killed() {
    local daemon collector
    daemon=$(property sgpu MainPID)
    collector=$(property sgpu-collector MainPID)
    wait_until pgrep sgpu-nvml
    kill -KILL "$daemon" "$collector"
    wait_until runs_anew sgpu "$daemon"
    wait_until runs_anew sgpu-collector "$collector"
    if journalctl --boot --unit=sgpu | grep 'Killing process'; then fail "systemd killed a child of the daemon"; fi
}

the_watchdog_is_fed_and_restarts_a_service_that_hangs() {
    local unit
    local -A pids
    for unit in "${services[@]}"; do
        prints 5min property "$unit" WatchdogUSec
        printf '[Service]\nWatchdogSec=30\n' | systemctl edit --runtime --stdin --drop-in=watchdog "$unit"
    done
    systemctl restart "${services[@]}"
    for unit in "${services[@]}"; do
        feeds_the_watchdog "$unit"
        pids[$unit]=$(property "$unit" MainPID)
        kill -STOP "${pids[$unit]}"
    done
    for unit in "${services[@]}"; do
        wait_until runs_anew "$unit" "${pids[$unit]}"
        says "$(journalctl --boot --unit="$unit")" 'Watchdog timeout'
        rm "/run/systemd/system/$unit.service.d/watchdog.conf"
    done
    systemctl daemon-reload
    systemctl restart "${services[@]}"
}

# From the collector's sandbox, and then from that of a daemon with no collector. Bob's mail goes
# to a file in his home.
both_services_deliver_through() { # AGENT
    local sender
    as bob sh -c 'echo /home/bob/inbox >.forward'
    for sender in sgpu-collector sgpu; do
        rm -f /home/bob/inbox
        if [[ $sender == sgpu ]]; then configure; else configure_cluster; fi
        systemctl restart "$sender"
        says "$(doctor_on mail --test-mail bob@localhost)" 'ok: '
        wait_until has_mail /home/bob/inbox "$1"
    done
    configure_cluster
    systemctl restart "${services[@]}"
}

both_services_deliver_through_exim() {
    both_services_deliver_through '(Exim '
}

both_services_deliver_through_postfix() {
    debconf-set-selections <<<'postfix postfix/main_mailer_type select Local only'
    systemctl stop exim4
    dpkg --force-depends --remove exim4-daemon-light exim4-base exim4-config
    dpkg --install /var/cache/postfix/*.deb
    systemctl start postfix
    both_services_deliver_through '(Postfix'
}

# The example runs from the package, in the collector's sandbox and then in that of a lone daemon.
both_services_post_to_a_chat() {
    local sender
    cat >/root/webhook <<'END'
printf 'HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n'
cat >>/root/posted
END
    systemd-run --unit=webhook systemd-socket-activate --listen=127.0.0.1:9499 --accept --inetd /bin/sh /root/webhook
    wait_until bash -c ': </dev/tcp/127.0.0.1/9499'
    (umask 077 && echo http://127.0.0.1:9499/hook >/etc/sgpu/chat-url)
    for sender in sgpu-collector sgpu; do
        rm -f /root/posted
        if [[ $sender == sgpu ]]; then configure; else configure_cluster; fi
        blocks_of notify.md '## Post to a chat' toml >>/etc/sgpu/sgpu.toml
        systemctl restart "$sender"
        says "$(doctor_on notify --test-notify)" 'ok: '
        wait_until grep -F 'Test notification' /root/posted
    done
    systemctl stop webhook
    rm /etc/sgpu/chat-url
    configure_cluster
    systemctl restart "${services[@]}"
}
