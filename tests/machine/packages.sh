#!/usr/bin/env bash
# Upgrading, removing and reinstalling the packages, on a site that uses them.

both_services_are() { # active|inactive
    prints "$1"$'\n'"$1" systemctl is-active sgpu sgpu-collector
}

slurm_runs_and_mails_a_job() {
    local job
    job=$(submit alice true --gres=gpu:1 --mail-type=END --mail-user=alice)
    wait_until has_mail /var/mail/alice "Subject: Slurm Job_id=$job "
    wait_until grep "^epilog $job " /var/log/site-hooks
    no_node_has_drained
}

the_records_are_still_there() {
    wait_until bash -c 'sgpu history --user alice | grep train'
}

the_mail_at_a_jobs_end_has_its_gpu_use() {
    echo MailProg=/usr/bin/sgpu-mail >>/etc/slurm/slurm.conf
    scontrol reconfigure
    no_node_has_drained
    run_job alice --mail-type=END --mail-user=alice --job-name=mailed
    # Slurm's own subject has "Name=mailed".
    wait_until grep -E '^Job .*mailed' /var/mail/alice
}

an_upgrade_restarts_what_runs_and_nothing_else() {
    local pid
    systemctl stop sgpu-collector
    pid=$(property sgpu MainPID)
    dpkg --install /share/packages/sgpu_*.deb
    runs_anew sgpu "$pid"
    prints inactive systemctl is-active sgpu-collector
    systemctl start sgpu-collector
}

after_removal_slurm_still_runs_and_mails_jobs() {
    dpkg --remove sgpu
    both_services_are inactive
    slurm_runs_and_mails_a_job
}

reinstalling_starts_the_services_again() {
    dpkg --install /share/packages/sgpu_*.deb
    prints $'enabled\nenabled' systemctl is-enabled sgpu sgpu-collector
    both_services_are active
    cmp /usr/bin/sgpu-mail /share/sgpu-mail
    the_records_are_still_there
}

a_purge_leaves_the_records_and_a_mailprog_that_is_in_use() {
    dpkg --purge sgpu
    prints '' find /etc/systemd/system -name 'sgpu*.service'
    test -s /var/lib/sgpu/sgpu.db
    slurm_runs_and_mails_a_job
}

the_package_replaces_a_unit_that_setup_wrote() {
    dpkg-deb --fsys-tarfile /share/packages/sgpu_*.deb | tar --extract --to-stdout ./usr/bin/sgpu >/usr/local/bin/sgpu
    chmod +x /usr/local/bin/sgpu
    /usr/local/bin/sgpu setup --apply
    systemctl daemon-reload
    systemctl enable --now sgpu
    prints /etc/systemd/system/sgpu.service property sgpu FragmentPath
    says "$(dpkg --install /share/packages/sgpu_*.deb 2>&1)" sgpu.service.sgpu-old '/usr/local/bin/sgpu comes before'
    rm /usr/local/bin/sgpu
    prints /usr/lib/systemd/system/sgpu.service property sgpu FragmentPath
    prints /usr/bin/sgpu readlink "/proc/$(property sgpu MainPID)/exe"
    prints enabled systemctl is-enabled sgpu
}

the_page_takes_sgpu_out_altogether() {
    sed -i /^MailProg=/d /etc/slurm/slurm.conf
    yes | follow install.md '## Removing' || [[ ${PIPESTATUS[1]} == 0 ]]
    if grep sgpu /etc/slurm/slurm.conf; then fail "slurm.conf still names sgpu"; fi
    prints '' find /usr/bin /etc/systemd/system/multi-user.target.wants -name 'sgpu*'
    wait_until prints COMPLETED slurm_state "$(submit alice true --gres=gpu:1)"
    no_node_has_drained
}

# Debian's rpm knows of no installed package, hence --nodeps.
the_rpm_survives_removal_and_reinstalling() {
    rpm --install --nodeps /share/packages/sgpu-*.rpm
    test -s /usr/share/zsh/site-functions/_sgpu
    prints inactive systemctl is-active sgpu
    systemctl enable --now sgpu
    rpm --erase sgpu
    prints inactive systemctl is-active sgpu
    test -x /usr/bin/sgpu-mail
    rpm --install --nodeps /share/packages/sgpu-*.rpm
    prints active systemctl is-active sgpu
    the_records_are_still_there
}
