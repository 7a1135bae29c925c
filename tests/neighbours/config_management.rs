//! The hooks that the package ships.

use crate::{machine::Machine, support::*};

/// `is_paused` asks the tool itself.
fn pauses_and_resumes(machine: &Machine, hooks: &str, is_paused: &str, pause: &str, uninstall: &str) {
    let (rig, maint) = (&machine.rig, format!("maint web-1 --change C --pause-config {AT_ONCE}"));
    let restore = format!("restore C {AT_ONCE}");
    rig.edit_inventory(|text| text + hooks);
    machine.run(is_paused).exits(1);
    rig.ok(&maint);
    machine.ok(is_paused);
    rig.ok(&restore);
    machine.run(is_paused).exits(1);

    // Somebody else's pause stays.
    machine.ok(pause);
    rig.ok(&maint);
    rig.ok(&restore);
    machine.ok(is_paused);

    machine.ok(uninstall);
    rig.run(&format!("{maint} --allow no-way-back")).exits(4).says("config_is_paused");
}

#[test]
fn puppet_is_paused_and_resumed_and_a_missing_one_is_not_called_paused() {
    pauses_and_resumes(
        &Machine::boot(),
        include_str!("../../packaging/hooks/puppet.toml"),
        "sudo puppet agent --test --waitforcert 0 2>&1 | grep -q 'administratively disabled'",
        "sudo puppet agent --disable colleague",
        "sudo dpkg --remove puppet-agent",
    );
}

/// Debian has no Chef, so the timer is the only part that is real.
#[test]
fn chefs_timer_is_paused_and_resumed_and_a_missing_one_is_not_called_paused() {
    let machine = Machine::boot();
    machine.write(
        "/etc/systemd/system/chef-client.service",
        "[Service]\nType=oneshot\nExecStart=systemctl reload haproxy\n",
    );
    machine.write(
        "/etc/systemd/system/chef-client.timer",
        "[Timer]\nOnActiveSec=30min\n[Install]\nWantedBy=timers.target\n",
    );
    machine.ok("sudo systemctl enable --now chef-client.timer");
    pauses_and_resumes(
        &machine,
        include_str!("../../packaging/hooks/chef.toml"),
        "! systemctl list-timers | grep -q chef-client",
        "sudo systemctl stop chef-client.timer",
        "sudo rm /etc/systemd/system/chef-client.*; sudo systemctl daemon-reload",
    );
}
