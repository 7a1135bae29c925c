//! Real sudo and PAM for an ordinary user. The node's sshd runs in a mount namespace with its own
//! copy of /etc, so this machine's accounts and sudoers are not touched. That takes root.

use std::{fs, os::unix::fs::MetadataExt};

use crate::support::{terminal::Terminal, *};

/// The rules that docs/reference/ssh.md gives, for these paths.
fn documented_rules(node: &LabNode) -> String {
    let page = include_str!("../../docs/reference/ssh.md");
    let rules = page.split("```sudoers\n").nth(1).unwrap().split("```").next().unwrap();
    let folder = node.folder.display();
    rules
        .replace("/run/haproxy/admin.sock", &format!("{folder}/admin.sock"))
        .replace("/run/haproxy-master.sock", &format!("{folder}/master.sock"))
        .replace("/var/lib/haproxy/server-state", &format!("{folder}/server-state"))
}

/// A rig whose nodes know a user `operator1` in the group `sre`; `None`, loudly, without root.
fn as_ordinary_user(nodes: usize, sshd: &str) -> Option<(Rig, tempfile::TempDir)> {
    if !rustix::process::getuid().is_root() {
        assert!(std::env::var_os("CI").is_none(), "CI must run the sudo tests, which need root");
        std::io::Write::write_all(&mut std::io::stderr(), b"NOT RUN: the sudo and PAM tests need root\n")
            .unwrap();
        return None;
    }
    let private = tempfile::tempdir().unwrap();
    sh(private.path(), "chmod 755 .; mkdir etc; cd /etc
        cp -a pam.d security nsswitch.conf hosts login.defs alternatives ld.so.cache $OLDPWD/etc; cd $OLDPWD/etc
        grep -E '^(root|sshd):' /etc/passwd > passwd; echo operator1:x:45678:45678::/:/bin/sh >> passwd
        printf 'root:x:0:\\nsre:x:45678:\\n' > group; echo 127.0.0.1 $(uname -n) >> hosts
        printf 'root:*:20000::::::\\noperator1:%s:20000::::::\\n' $(openssl passwd -6 123456) > shadow
        printf 'auth required pam_unix.so\\naccount required pam_permit.so\\nsession required pam_permit.so\\n' > pam.d/sshd
        echo '%sre ALL=(ALL) ALL' > sudoers; chmod 440 sudoers");
    let script = format!("mount --bind {}/etc /etc && exec \"$@\"", private.path().display());
    let sshd_wrapper = ["unshare", "--mount", "sh", "-c", &script, "sh"].map(String::from).into();
    let rig = Rig::new(Shape {
        nodes,
        ssh: true,
        pins: true,
        backends: Some(PAIR.into()),
        sshd: sshd.into(),
        sshd_wrapper,
        ..Shape::default()
    });
    sh(
        &rig.folder,
        "chmod 755 . haproxy-*; chmod 644 authorized_keys; chmod 600 haproxy-*/master.sock haproxy-*/server-state",
    );
    rig.prefer_in_ssh_config("Host haproxy-*\n User operator1");
    Some((rig, private))
}

#[test]
fn the_documented_sudoers_lines_reach_a_root_only_socket_master_and_state_file() {
    let Some((rig, private)) = as_ordinary_user(1, "") else { return };
    let node = &rig.nodes[0];
    rig.run("doctor").exits(4).says("set `sudo = true`");
    rig.edit_inventory(|text| text.replace("[defaults]\n", "[defaults]\nsudo = true\n"));
    rig.run(&format!("maint a {AT_ONCE}")).exits(3).says("sudo wants a password");

    fs::write(private.path().join("etc/sudoers"), documented_rules(node)).unwrap();
    std::os::unix::fs::chown(node.state_file(), Some(0), Some(4321)).unwrap();
    rig.ok("doctor").says("through sudo and socat").says("the master socket answers").says("pins can work");
    rig.ok(&format!("maint a --change C {AT_ONCE}")).never_says("not counted");
    let watcher = rig.watcher("C", "");
    node.reload().unwrap();
    assert_eq!(rig.bits("web/a"), [1]);
    watcher.wait_for("reload, new worker");
    until("no old worker is left", || {
        node.ask_master("show proc").is_ok_and(|list| list.matches(" worker ").count() == 1)
    });
    rig.ok(&format!("restore C {AT_ONCE}"));
    let file = fs::metadata(node.state_file()).unwrap();
    assert_eq!(
        (rig.bits("web/a"), file.uid(), file.gid(), file.mode() & 0o777, file.len()),
        (vec![0], 0, 4321, 0o600, 2)
    );
}

#[test]
fn a_second_factor_is_asked_for_once_and_again_under_the_screen() {
    let sshd =
        "UsePAM yes\nKbdInteractiveAuthentication yes\nAuthenticationMethods publickey,keyboard-interactive";
    let Some((rig, private)) = as_ordinary_user(3, sshd) else { return };
    fs::write(private.path().join("etc/sudoers"), "%sre ALL=(root) NOPASSWD: ALL\n").unwrap();
    rig.edit_inventory(|text| text.replace("[defaults]\n", "[defaults]\nsudo = true\n"));
    rig.run("status").exits(4).says("needs a terminal");
    let mut terminal = Terminal::open(&rig, &format!("maint a --watch {AT_ONCE}"));
    terminal.answer("Password:", "123456").shows("3 held");

    // The code changes, as a one-time code does, and the connections are lost.
    sh(private.path(), "sed -i \"s|^operator1:[^:]*|operator1:$(openssl passwd -6 654321)|\" etc/shadow");
    rig.relay.as_ref().unwrap().cut();
    terminal.shows("a login is waiting").press("654321").shows("••••••").press("\r").shows("3 held");
    assert!(!String::from_utf8_lossy(&terminal.bytes.lock().unwrap()).contains("654321"));
    terminal.press("\x03").exits(130);
}

#[test]
fn a_password_works_beside_keyboard_interactive_and_before_a_key() {
    for methods in ["any", "password,publickey"] {
        // Without PAM, sshd offers keyboard-interactive and has nothing to ask.
        let sshd = format!(
            "PasswordAuthentication yes\nKbdInteractiveAuthentication yes\nAuthenticationMethods {methods}"
        );
        let Some((rig, private)) = as_ordinary_user(2, &sshd) else { return };
        fs::write(private.path().join("etc/sudoers"), "%sre ALL=(root) NOPASSWD: ALL\n").unwrap();
        rig.edit_inventory(|text| text.replace("[defaults]\n", "[defaults]\nsudo = true\n"));
        if methods == "any" {
            rig.nodes.iter().for_each(|node| reconfigure_sshd(node, "AuthorizedKeysFile none"));
        }
        let mut terminal = Terminal::open(&rig, "status");
        terminal.answer("Password:", "123456").shows("2 of 2 nodes read").exits(0);
        assert_eq!(terminal.screen().matches("Password:").count(), 1);

        rig.prefer_in_ssh_config("PasswordAuthentication no");
        Terminal::open(&rig, "status").shows("permission denied").exits(4);
    }
}

#[test]
fn the_units_privileges_let_a_direct_node_use_sudo() {
    let Some((rig, private)) = as_ordinary_user(1, "") else { return };
    fs::write(private.path().join("etc/sudoers"), documented_rules(&rig.nodes[0])).unwrap();
    rig.edit_inventory(|text| text.replace("via = \"ssh\"", "via = \"direct\"\nsudo = true"));
    // The user may not be able to enter the build folder.
    fs::copy(HAFLEET, private.path().join("hafleet")).unwrap();
    let unit = include_str!("../../packaging/hafleet-watch@.service");
    // setpriv makes the same prctl call as systemd.
    let confined = if unit.lines().any(|line| line == "NoNewPrivileges=yes") { "--no-new-privs" } else { "" };
    let script = format!(
        "cd {}; mount --bind etc /etc; mkdir -m 777 state; \
         exec setpriv --reuid 45678 --regid 45678 --clear-groups {confined} ./hafleet --state-dir state doctor",
        private.path().display()
    );
    let ran = Running::start(rig.program("unshare").args(["--mount", "sh", "-ec", &script])).finish();
    ran.exits(0).says("through sudo and socat");
}
