//! A watcher that logs in again sees what a fresh `ssh` would see.

use std::fs;

use crate::support::*;

/// A watcher that holds one node, with these lines first in its ssh config.
fn watching(prepare: impl FnOnce(&Rig) -> String) -> (Rig, Running) {
    let rig = Rig::new(Shape { nodes: 1, ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    rig.prefer_in_ssh_config(&prepare(&rig));
    let watcher = rig.spawn(&format!("maint a --change C --watch {AT_ONCE}"));
    watcher.wait_for("watch by");
    (rig, watcher)
}

fn rebuild(rig: &Rig) {
    sh(&rig.folder, "ssh-keygen -q -t ed25519 -N '' -f rebuilt");
    edit(&rig.nodes[0].folder.join("sshd_config"), |text| text.replace("/host_key", "/rebuilt"));
    reconfigure_sshd(&rig.nodes[0], "");
}

fn cut_and_reload(rig: &Rig) {
    rig.relay.as_ref().unwrap().cut();
    rig.nodes[0].reload().unwrap();
}

#[test]
fn accept_new_refuses_a_key_that_changes_during_the_run() {
    let (rig, watcher) = watching(|rig| {
        let file = rig.folder.join(".ssh/learnt");
        format!(
            "Host haproxy-*\n StrictHostKeyChecking accept-new\n HashKnownHosts yes\n UserKnownHostsFile {file:?}"
        )
    });
    let file = rig.folder.join(".ssh/learnt");
    let learnt = fs::read_to_string(&file).unwrap();
    assert!(learnt.starts_with("|1|"), "{learnt}");
    rebuild(&rig);
    cut_and_reload(&rig);
    watcher.wait_for("has changed");
    assert_eq!((fs::read_to_string(&file).unwrap(), rig.bits("web/a")), (learnt, vec![0]));

    let hint = watcher.output().split('`').find(|part| part.starts_with("ssh-keygen")).unwrap().to_owned();
    assert!(hint.contains(&format!("-f {} -R", file.display())), "{hint}");
    sh(&rig.folder, &hint);
    rig.ok("status");
}

#[test]
fn a_corrected_known_hosts_is_read() {
    let (rig, watcher) = watching(|_| String::new());
    rebuild(&rig);
    sh(
        &rig.folder,
        &format!("echo \"[127.0.0.1]:{} $(cat rebuilt.pub)\" >> known_hosts", rig.nodes[0].ssh_port),
    );
    cut_and_reload(&rig);
    watcher.wait_for("REPAIRED");
}

#[test]
fn a_certificate_renewed_in_the_agent_is_used() {
    let issue = |rig: &Rig, authority: &str| {
        let script = format!(
            "export SSH_AUTH_SOCK=agent.sock; ssh-keygen -q -t ed25519 -N '' -f {authority}
            ssh-keygen -q -s {authority} -I me -n $(id -un) user_key.pub; ssh-add -qD; ssh-add -q user_key
            rm user_key-cert.pub; echo cert-authority $(cat {authority}.pub) > authorized_keys"
        );
        sh(&rig.folder, &script);
    };
    let mut agent = None;
    let (rig, watcher) = watching(|rig| {
        let socket = rig.folder.join("agent.sock");
        agent = Some(Running::start(rig.program("ssh-agent").args(["-D", "-a"]).arg(&socket)));
        until("the agent listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        issue(rig, "monday");
        format!("IdentityAgent {socket:?}")
    });
    issue(&rig, "tuesday");
    cut_and_reload(&rig);
    watcher.wait_for("REPAIRED");
}

#[test]
fn a_replaced_key_file_is_read() {
    let (rig, watcher) = watching(|_| String::new());
    sh(
        &rig.folder,
        "rm user_key; ssh-keygen -q -t ed25519 -N '' -f user_key; cp user_key.pub authorized_keys",
    );
    cut_and_reload(&rig);
    watcher.wait_for("REPAIRED");
}

#[test]
fn a_node_is_followed_to_its_new_address_in_the_ssh_config() {
    let (rig, watcher) = watching(|_| String::new());
    let (node, port) = (&rig.nodes[0], rig.ports.take().unwrap());
    edit(&node.folder.join("sshd_config"), |text| {
        text.replace(&format!(":{}", node.ssh_port), &format!(":{port}"))
    });
    reconfigure_sshd(node, "");
    rig.prefer_in_ssh_config(&format!("Host haproxy-*\n Port {port}"));
    cut_and_reload(&rig);
    watcher.wait_for("REPAIRED");
}
