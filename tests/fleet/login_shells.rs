//! What stands between sshd and hafleet's commands: the login shell and its profile.

use std::fs;

use crate::support::*;

fn logging_in_with(command: &str) -> Rig {
    let sshd = format!("AllowStreamLocalForwarding no\nForceCommand {command}");
    Rig::new(Shape { nodes: 1, ssh: true, pins: true, backends: Some(PAIR.into()), sshd, ..Shape::default() })
}

#[test]
fn pins_and_hooks_work_with_tcsh_and_fish() {
    for shell in ["tcsh", "fish"] {
        // sshd runs a command as `SHELL -c COMMAND`.
        let rig = logging_in_with(&format!("exec {shell} -c \"$SSH_ORIGINAL_COMMAND\""));
        let node = &rig.nodes[0];
        rig.edit_inventory(|text| text.replace("echo \"$HAFLEET_REASON\"", "ps -eww -o args="));
        rig.ok("doctor").says("pins can work");
        rig.ok(&format!("maint a --change C --pause-config {AT_ONCE}"));
        let processes = fs::read_to_string(node.folder.join("chef-paused")).unwrap();
        assert!(processes.contains(&format!("-{}-writes", node.name)), "the run's tag is in:\n{processes}");
        node.reload().unwrap();
        assert_eq!(rig.bits("web/a"), [1], "{shell}");
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert_eq!((rig.bits("web/a"), rig.nodes_with_file("chef-paused").len()), (vec![0], 0));
    }
}

#[test]
fn a_profiles_complaints_are_not_taken_for_the_commands() {
    let rig = logging_in_with(". {lab}/profile; eval \"$SSH_ORIGINAL_COMMAND\"");
    let profile = |text: &str| fs::write(rig.folder.join("profile"), text).unwrap();
    let noise = "cat /no/such/file; socat STDIO UNIX-CONNECT:/no/such/agent </dev/null";
    profile(noise);
    rig.ok("doctor").says("pins can work");

    // A state file that cannot be read is not a missing one.
    sh(&rig.nodes[0].folder, "rm -f server-state; mkdir server-state");
    rig.run("doctor").exits(4).says("Is a directory");

    // socat fails, but not because HAProxy is stopped.
    rig.edit_inventory(|text| text.replace("admin.sock", "haproxy.cfg/admin.sock"));
    rig.run("doctor").exits(4).says("Not a directory").never_says("nothing listens");

    profile(&format!("{noise}; exit 3"));
    rig.run("doctor").exits(4).says("did not start").never_says("nothing listens");

    profile("exec 2>&1");
    rig.edit_inventory(|text| text.replace("haproxy.cfg/admin.sock", "admin.sock"));
    rig.ok("status");
}
