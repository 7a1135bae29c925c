//! SSH as operators have it, against real sshd.

use std::{fs, time::Duration};

use crate::support::{agent::Agent, terminal::Terminal, *};

fn small(nodes: usize, sshd: &str) -> Rig {
    Rig::new(Shape { nodes, ssh: true, backends: Some(PAIR.into()), sshd: sshd.into(), ..Shape::default() })
}

fn holds_through_a_reload(rig: &Rig, flags: &str) -> Running {
    let running = rig.spawn(&format!("maint a --change C --watch --parallel-zones {flags} {AT_ONCE}"));
    running.wait_for("watch by");
    rig.nodes[0].reload().unwrap();
    until("every node is held", || rig.bits("web/a").iter().all(|bits| *bits == 1));
    running
}

#[test]
fn a_rollout_and_watch_of_77_nodes_cost_78_signatures_or_one_with_the_certificate() {
    let rig = small(77, "");
    let (agent, relay) = (Agent::install(&rig, "ed25519"), rig.relay.as_ref().unwrap());
    holds_through_a_reload(&rig, "--timeout 20s").stop("INT").exits(130);
    assert_eq!((agent.signed(), relay.connections()), (78, 1));

    agent.certify(&rig, "");
    let watcher = holds_through_a_reload(&rig, "--timeout 20s");
    relay.cut();
    rig.nodes[76].reload().unwrap();
    watcher.wait_for("haproxy-registry-12: REPAIRED");
    rig.nodes[40].reload().unwrap();
    watcher.wait_for("haproxy-ci-02: REPAIRED");
    assert_eq!((agent.signed(), relay.connections()), (79, 3));
}

#[test]
fn three_missed_touches_in_a_row_leave_every_node_done() {
    let rig = small(6, "");
    let agent = Agent::install(&rig, "sk");
    {
        let mut token = agent.token.lock().unwrap();
        (token.refuse_after, token.refuse_next, token.delay) = (2, 3, Duration::from_millis(400));
    }
    rig.ok(&format!("maint a {AT_ONCE}")).says("touch your key (3 of 7): missed 3");
    assert_eq!((rig.bits("web/a"), agent.signed()), (vec![1; 6], 7));
    assert_eq!(
        sh(&rig.folder, "cat haproxy-*/sshd.log | grep -c 'preauth' || true").trim(),
        "0",
        "no login was abandoned"
    );
}

#[test]
fn a_key_that_never_signs_fails_by_name_or_waits_for_the_operator() {
    let rig = small(3, "");
    let agent = Agent::install(&rig, "ecdsa");
    let refuse = |times| {
        let mut token = agent.token.lock().unwrap();
        (token.refuse_after, token.refuse_next) = (token.signed + 2, times);
    };
    refuse(100);
    rig.run(&format!("maint a {AT_ONCE}"))
        .exits(3)
        .says("cannot log in to haproxy-main-0")
        .says("refused to sign 5 times");
    assert_eq!((rig.bits("web/a"), agent.token.lock().unwrap().refuse_next), (vec![0; 3], 95));
    refuse(5);
    Terminal::open(&rig, &format!("maint a --plain {AT_ONCE}")).answer("then press Enter", "").exits(0);
    assert_eq!(rig.bits("web/a"), [1; 3]);
}

#[test]
fn the_session_certificate_works_with_each_kind_of_key_and_falls_back_where_refused() {
    for kind in ["rsa", "ecdsa", "sk"] {
        let rig = small(2, "");
        let agent = Agent::install(&rig, kind);
        agent.certify(&rig, "");
        agent.token.lock().unwrap().refuse_next = 1;
        rig.ok("doctor").says("costs 1 signature ");
        fs::write(rig.folder.join("authorized_keys"), &agent.public).unwrap();
        rig.ok("doctor").says("costs 4 signatures");
        assert_eq!(agent.signed(), 5, "{kind}");
    }
}

#[test]
fn an_expired_session_certificate_is_renewed_with_one_signature() {
    let rig = small(3, "");
    let agent = Agent::install(&rig, "ed25519");
    agent.certify(&rig, "certificate_lifetime = \"5s\"");
    let watcher = holds_through_a_reload(&rig, "");
    let expiry = std::time::Instant::now() + Duration::from_secs(6);
    until("the certificate has expired", || std::time::Instant::now() > expiry);
    rig.relay.as_ref().unwrap().cut();
    rig.nodes[2].reload().unwrap();
    watcher.wait_for("haproxy-main-03: REPAIRED");
    assert_eq!(agent.signed(), 2);
}

#[test]
fn one_sshd_at_default_max_startups_lets_every_node_in() {
    let rig = small(40, "");
    rig.prefer_in_ssh_config(&format!("Host haproxy-*\n Port {}\n ProxyJump none", rig.nodes[0].ssh_port));
    rig.ok(&format!("maint a --timeout 20s {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1; 40]);
    assert!(!sh(&rig.nodes[0].folder, "cat sshd.log").contains("MaxStartups"));
}

#[test]
fn two_sessions_no_forwarding_a_banner_and_a_noisy_profile_still_work() {
    let sshd = "MaxSessions 2\nAllowTcpForwarding no\nAllowStreamLocalForwarding no\nBanner {lab}/lab.toml\n\
                ForceCommand printf 'Welcome\\n> '; echo mail >&2; eval \"$SSH_ORIGINAL_COMMAND\"";
    let rig = Rig::new(Shape {
        ssh: true,
        pins: true,
        backends: Some(PAIR.into()),
        sshd: sshd.into(),
        ..Shape::default()
    });
    rig.ok("doctor").says("through socat");
    let watcher = holds_through_a_reload(&rig, "--pause-config --drain 1s");
    watcher.wait_for("haproxy-main-01: reload");
    rig.ok(&format!("restore C {AT_ONCE}"));
    watcher.finish().exits(0);
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn a_missing_socat_and_a_missing_socket_are_named() {
    let rig = small(
        1,
        "AllowStreamLocalForwarding no\nForceCommand PATH={lab}/bin; eval \"$SSH_ORIGINAL_COMMAND\"",
    );
    sh(&rig.folder, "mkdir bin; ln -s /bin/sh bin");
    rig.run("doctor").exits(4).says("install socat");
    sh(&rig.folder, "ln -s $(command -v socat) bin");
    rig.edit_inventory(|text| text.replace("admin.sock", "a,b c:d.sock"));
    rig.run("doctor").exits(4).says("nothing listens on");
    sh(&rig.nodes[0].folder, "ln -s admin.sock 'a,b c:d.sock'");
    rig.ok("status");
}

#[test]
fn forced_rekeys_during_a_hold_lose_nothing() {
    let rig = small(2, "RekeyLimit 16K 1s\nLogLevel DEBUG1");
    let watcher = holds_through_a_reload(&rig, "--poll 10ms");
    until("there have been many rekeys", || {
        sh(&rig.nodes[1].folder, "cat sshd.log").matches("SSH2_MSG_NEWKEYS received").count() > 20
    });
    rig.nodes[1].reload().unwrap();
    watcher.wait_for("haproxy-main-02: REPAIRED");
    watcher.stop("INT").never_says("LOST");
    assert_eq!(sh(&rig.nodes[1].folder, "grep -c 'Accepted publickey' sshd.log").trim(), "1");
}

#[test]
fn host_keys_are_judged_as_openssh_judges_them() {
    let rig = small(1, "");
    sh(
        &rig.folder,
        "for k in ca other; do ssh-keygen -q -t ed25519 -N '' -f $k; done; ssh-keygen -q -t rsa -N '' -f rsa
        ssh-keygen -q -s ca -h -I node -n 127.0.0.1 host_key.pub",
    );
    let (node, lab) = (&rig.nodes[0], rig.folder.display());
    reconfigure_sshd(node, &format!("HostKey {lab}/rsa\nHostCertificate {lab}/host_key-cert.pub"));
    let key = |name: &str| fs::read_to_string(rig.folder.join(format!("{name}.pub"))).unwrap();
    let (ours, other, ca, here) =
        (key("host_key"), key("other"), key("ca"), format!("[127.0.0.1]:{}", node.ssh_port));
    let config = fs::read_to_string(rig.folder.join("ssh_config")).unwrap();
    fs::write(rig.folder.join("hashed"), format!("{here} {ours}")).unwrap();
    let hashed = sh(&rig.folder, "ssh-keygen -q -H -f hashed >/dev/null 2>&1; cat hashed");
    for (known, option, refusal) in [
        (format!("{here}\t{ours}"), "", None),
        (hashed, "", None),
        (format!("[127.0.0.?]:* {ours}"), "", None),
        (format!("127.0.0.1 {ours}"), "", None),
        (format!("{here} {other}{here} {ours}"), "", None),
        (format!("{here} {}", key("rsa")), "", None),
        (format!("alias {ours}"), "HostKeyAlias alias", None),
        (format!("@cert-authority * {ca}"), "", None),
        (String::new(), "StrictHostKeyChecking no", None),
        (String::new(), "StrictHostKeyChecking accept-new", None),
        (String::new(), "", Some("is unknown")),
        (String::new(), "StrictHostKeyChecking accept-new\n UserKnownHostsFile none", Some("is unknown")),
        (format!("127.0.0.1 {other}"), "", Some("is unknown")),
        (format!("[127.0.0.1]:1 {ours}"), "", Some("is unknown")),
        (format!("*,!{here},!127.0.0.1 {ours}"), "", Some("is unknown")),
        (format!("@cert-authority * {other}"), "", Some("is unknown")),
        (format!("@cert-authority * {ca}"), "HostKeyAlias not-a-principal", Some("is unknown")),
        (format!("{here} {other}"), "StrictHostKeyChecking accept-new", Some("has changed")),
        (format!("{here} {ours}@revoked * {ours}"), "", Some("is revoked")),
        (format!("@cert-authority * {ca}@revoked * {ca}"), "", Some("is revoked")),
    ] {
        fs::write(
            rig.folder.join("ssh_config"),
            format!("Host *\n ProxyJump none\n UpdateHostKeys no\n {option}\n{config}"),
        )
        .unwrap();
        fs::write(rig.folder.join("known_hosts"), &known).unwrap();
        let openssh = rig
            .program("ssh")
            .args(["-F", "ssh_config", "-oBatchMode=yes", &node.name, "true"])
            .output()
            .unwrap();
        assert_eq!(openssh.status.success(), refusal.is_none(), "ssh itself, with {option} and {known}");
        fs::write(rig.folder.join("known_hosts"), &known).unwrap();
        match refusal {
            Some(why) => rig.run("status").exits(4).says(why),
            None => rig.ok("status"),
        };
        assert_eq!(
            fs::read_to_string(rig.folder.join("known_hosts")).unwrap() != known,
            known.is_empty() && refusal.is_none()
        );
    }
}

#[test]
fn jump_chains_proxy_commands_certificates_and_long_key_lists_work() {
    let rig = small(2, "");
    let config = fs::read_to_string(rig.folder.join("ssh_config")).unwrap();
    sh(&rig.folder, "for k in 1 2 3 4 5 6 7 8 ca signed; do ssh-keygen -q -t ed25519 -N '' -f key$k; done; ssh-keygen -q -t rsa -N '' -f rsa
        ssh-keygen -q -s keyca -I me -n $(id -un) keysigned.pub; { cat rsa.pub; echo cert-authority $(cat keyca.pub); } >> authorized_keys");
    let wrong: String =
        (1..=8).map(|number| format!(" IdentityFile {}/key{number}\n", rig.folder.display())).collect();
    for config in [
        format!(
            "Host haproxy-main-02\n ProxyJump bastion,haproxy-main-01:{}\n{config}",
            rig.nodes[0].ssh_port
        ),
        format!("Host haproxy-*\n ProxyCommand socat - TCP:%h:%p\n{config}"),
        config.replace("user_key", "rsa"),
        config.replace("user_key", "keysigned"),
        format!("Host *\n{wrong}{config}"),
    ] {
        fs::write(rig.folder.join("ssh_config"), config).unwrap();
        rig.ok("status").says("2 of 2 nodes read");
    }
    fs::write(rig.folder.join("ssh_config"), config.replace("user_key", "key1")).unwrap();
    rig.run("doctor").exits(4).says("login: through bastion").says("it refused");
}

#[test]
fn an_encrypted_key_is_asked_for_once() {
    let rig = small(3, "");
    sh(&rig.folder, "ssh-keygen -q -p -a 1 -N sesame -f user_key");
    rig.run("status").exits(4).says("needs its passphrase");
    let mut terminal = Terminal::open(&rig, "status");
    terminal.answer("Passphrase for", "sesame").shows("3 of 3 nodes read").exits(0);
    assert_eq!(terminal.screen().matches("Passphrase").count(), 1);
}

#[test]
fn the_system_client_is_a_transport() {
    let rig = small(2, "");
    rig.edit_inventory(|text| text.replace("via = \"ssh\"", "via = \"openssh\""));
    let watcher = holds_through_a_reload(&rig, "--pause-config");
    assert_eq!(sh(&rig.nodes[0].folder, "grep -c 'Accepted publickey' sshd.log").trim(), "1");
    rig.relay.as_ref().unwrap().cut();
    rig.nodes[1].reload().unwrap();
    watcher.wait_for("haproxy-main-02: REPAIRED");
    watcher.stop("KILL");
    let config = format!("-F {}/ssh_config", rig.folder.display());
    until("no ssh is left", || !sh(&rig.folder, "ps -eww -o args=").contains(&config));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0, 0]);
}

#[test]
fn doctor_groups_its_findings() {
    let rig = small(3, "");
    rig.nodes[1].edit_config(|config| config + "backend extra\n").unwrap();
    rig.nodes[1].reload().unwrap();
    rig.ok("doctor")
        .says("differs from the other main nodes: has extra")
        .says("3 nodes: haproxy-main-[01-03]");
    rig.prefer_in_ssh_config(&format!("Host haproxy-main-03\n Port {}", rig.ports.take().unwrap()));
    let findings = rig.run("doctor --json").exits(4).json().pop().unwrap();
    let first = &findings["findings"][0];
    assert_eq!(
        (&first["topic"], &first["nodes"][0], first["fix"].is_string()),
        (&"reachability".into(), &"haproxy-main-03".into(), true)
    );
}
