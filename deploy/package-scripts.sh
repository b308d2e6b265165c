#!/bin/sh
# What the .deb and the .rpm do as they are installed and removed. deploy/package copies these
# functions into each of their scripts, and adds the call.

units="sgpu.service sgpu-collector.service"
# dpkg sets it when it works in another root.
root=${DPKG_ROOT:-}
# Exists while the package is being installed, as opposed to upgraded.
not_an_upgrade=/run/sgpu-is-being-installed
mail_program=$root/usr/bin/sgpu-mail

has_systemd() {
    [ -z "$root" ] && [ -d /run/systemd/system ]
}

before_install() {
    if has_systemd; then : >"$not_an_upgrade"; fi
}

# Where there was no package, `sgpu setup` wrote a unit of its own, which would hide the packaged
# one. It is known by the quotes around its program. One with an admin's environment is left alone.
set_aside_unit_from_setup() {
    own=$root/etc/systemd/system/sgpu.service
    link=$root/etc/systemd/system/multi-user.target.wants/sgpu.service
    [ -f "$own" ] || return 0
    if ! grep -q '^ExecStart="/.*" daemon$' "$own" || grep -q '^Environment' "$own"; then
        echo "sgpu: $own hides the packaged unit. Delete it, and keep your changes with \`systemctl edit sgpu\`." >&2
        return 0
    fi
    mv "$own" "$own.sgpu-old"
    if [ -L "$link" ]; then ln -sf /usr/lib/systemd/system/sgpu.service "$link"; fi
    echo "sgpu: the packaged unit replaces the one that \`sgpu setup\` wrote, which is now $own.sgpu-old." >&2
}

after_install() {
    set_aside_unit_from_setup
    if [ -e "$root/usr/local/bin/sgpu" ]; then
        echo "sgpu: /usr/local/bin/sgpu comes before the packaged program in PATH. Delete it, and run \`sgpu setup --apply\`." >&2
    fi
    has_systemd || return 0
    systemctl daemon-reload || true
    for unit in $units; do
        # An upgrade leaves stopped what an admin has stopped.
        if [ -e "$not_an_upgrade" ] && systemctl --quiet is-enabled "$unit"; then
            systemctl restart "$unit" || true
        else
            systemctl try-restart "$unit" || true
        fi
    done
    rm -f "$not_an_upgrade"
}

# The units stay enabled, so that they run again when the package comes back.
before_removal() {
    # shellcheck disable=SC2086 # a list of words
    if has_systemd; then systemctl stop $units || true; fi
}

# Slurm sends no mail at all while its MailProg is missing.
after_removal() {
    mkdir -p "$root/usr/bin"
    cat >"$mail_program" <<'END'
#!/bin/sh
# Left by the sgpu package, in case slurm.conf names it as MailProg. If it does not, delete this file.
PATH=/usr/local/bin:/usr/bin:/bin
echo | mail -s "$2" -- "$3"
END
    chmod 755 "$mail_program"
    if has_systemd; then systemctl daemon-reload || true; fi
}

slurm_names_mail_program() {
    setting='^[^#]*MailProg *= */usr/bin/sgpu-mail'
    grep -Rqsi "$setting" "$root/etc/slurm" "$root/etc/slurm-llnl" && return
    [ -z "$root" ] && timeout 20 scontrol show config 2>/dev/null | grep -qi "$setting"
}

after_purge() {
    for unit in $units; do
        link=$root/etc/systemd/system/multi-user.target.wants/$unit
        # A link that leads somewhere is to a unit of the admin's own.
        [ -e "$link" ] || rm -f "$link"
    done
    if slurm_names_mail_program; then
        echo "sgpu: /usr/bin/sgpu-mail stays, because it is Slurm's MailProg. It now sends Slurm's plain mail." >&2
    else
        rm -f "$mail_program"
    fi
}
