//! Debian's own haproxy.service, and the package.

use crate::{
    machine::{Machine, landings, request},
    support::{clients::*, servers::http, *},
};

const INSTALL: &str = "sudo dpkg -i /srv/hafleet_*.deb";

#[test]
fn the_readmes_five_commands_drain_a_server_and_restore_it() {
    let machine = Machine::boot();
    machine.ok("if command -v socat || command -v nc; then exit 1; fi");
    machine.ok("cp /srv/*.deb .");
    machine.renew("reload");
    let readme = std::fs::read_to_string(in_the_project("README.md")).unwrap();
    let blocks = readme.split("```sh\n").skip(1);
    let block =
        blocks.map(|it| it.split("```").next().unwrap()).find(|it| it.contains("hafleet init")).unwrap();
    let served = block.lines().map(|line| {
        machine.ok(&format!("hafleet() {{ command hafleet --yes \"$@\"; }}; {line}"));
        landings()
    });
    let (both, one) = (only([Origin::B, Origin::C]), only([Origin::C]));
    assert_eq!(Vec::from_iter(served), [both.clone(), both.clone(), both.clone(), one, both]);
    machine.ok("hafleet -i lb.toml doctor; test -e /usr/share/doc/hafleet/docs/guides/zone.md");
}

#[test]
fn a_pin_holds_through_a_reload_a_restart_and_a_reboot() {
    let machine = Machine::with_pins();
    machine.rig.ok(&format!("maint web-1 --change C {AT_ONCE}"));
    let client = Client::doing(request);
    machine.renew("reload");
    machine.renew("restart");
    let boot = || machine.run("cat /proc/sys/kernel/random/boot_id; systemctl is-active haproxy");
    let first = boot().exits(0).stdout;
    machine.run("sudo systemctl reboot");
    until("it has booted again", || Some(boot()).is_some_and(|it| it.code == Some(0) && it.stdout != first));
    machine.rig.ok("verify C");
    assert_eq!(landings(), only([Origin::C]));
    assert!(!client.answers().contains(&Some(Origin::B)));
    machine.rig.ok(&format!("restore C {AT_ONCE}"));
    machine.renew("reload");
    assert_eq!(landings(), only([Origin::B, Origin::C]));
}

#[test]
fn two_units_run_side_by_side_and_hold_a_change_that_root_has_made() {
    let machine = Machine::boot();
    machine.ok(&format!(
        "{INSTALL}; sudo usermod -aG haproxy hafleet
        echo '[[nodes]]' | sudo tee /etc/hafleet/one.toml /etc/hafleet/two.toml
        sudo hafleet -i two --state-dir /var/lib/hafleet maint web-1 --change C {AT_ONCE}
        sudo systemctl start hafleet-watch@one hafleet-watch@two"
    ));
    until("each serves its metrics", || {
        let metrics = http(9877, "/metrics", None) + &http(9878, "/metrics", None);
        metrics.contains("fleet=\"one\"") && metrics.contains("hafleet_rows_held{fleet=\"two\"")
    });
    for how in ["reload", "restart"] {
        machine.renew(how);
        until("the unit has repaired the hold", || landings() == only([Origin::C]));
    }
    machine.ok(&format!("sudo hafleet -i two --state-dir /var/lib/hafleet restore C {AT_ONCE}"));
    assert_eq!(landings(), only([Origin::B, Origin::C]));
    let restarts =
        machine.ok("systemctl show --value -p NRestarts hafleet-watch@one hafleet-watch@two").stdout;
    assert_eq!(Vec::from_iter(restarts.split_whitespace()), ["0", "0"]);

    let watchers = || machine.run("pgrep -x hafleet").stdout;
    let before = watchers();
    machine.ok(INSTALL);
    until("an upgrade has replaced both", || {
        watchers().lines().filter(|pid| !before.lines().any(|old| old == *pid)).count() == 2
    });
    machine.ok("sudo dpkg --remove hafleet");
    assert_eq!(watchers(), "");
}

#[test]
fn a_node_without_socat_is_shut_down_and_restored() {
    let machine = Machine::boot();
    machine.rig.edit_inventory(|text| text + "\n[shutdown]\nquiet_for = '1s'\n");
    machine.rig.ok(&format!("shutdown --zone default --change S --allow min-nodes {AT_ONCE}"));
    machine.run("systemctl is-active haproxy").exits(3);
    machine.rig.ok("verify S");
    machine.rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(landings(), only([Origin::B, Origin::C]));
}

#[test]
fn a_node_that_is_rebooted_takes_no_traffic_before_its_holds_are_back() {
    let machine = Machine::boot();
    let rig = &machine.rig;
    let roll = "roll-nodes --node lb --reboot --run 'sudo systemctl reboot' --allow min-nodes --yes";
    rig.edit_inventory(|text| text + "\n[shutdown]\nquiet_for = '1s'\n");
    rig.ok(&format!("maint web-1 --change C {AT_ONCE}"));
    rig.run(roll).exits(3).says("reboot-leak");

    // Like a firewall rule, this keeps the client away only until the next boot.
    rig.edit_inventory(|text| {
        text + "[hooks]\nleave_rotation = 'cat /proc/sys/kernel/random/boot_id | sudo tee /srv/out'\n"
            + "join_rotation = 'sudo rm -f /srv/out'\n"
    });
    let folder = rig.folder.join("machine");
    let read = move |file: &str| std::fs::read_to_string(folder.join(file)).ok();
    let (first, look) = (read("boot_id"), read.clone());
    let client =
        Client::doing(
            move || if look("upper/srv/out") == look("boot_id") { String::new() } else { request() },
        );
    rig.ok(roll);
    assert_ne!(read("boot_id"), first);
    assert_eq!(landings(), only([Origin::C]));
    assert!(!client.answers().contains(&Some(Origin::B)));
    rig.ok("doctor");
    machine.ok("test ! -e /etc/systemd/system/haproxy.service.d/hafleet-reboot.conf");
}
