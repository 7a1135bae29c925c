//! hafleet gets in exactly where `ssh` does. Each set-up is tried with both.

use std::fs;

use crate::support::{agent::Agent, terminal::Terminal, *};

const STANDS_IN: &str = "is reached with the system's ssh";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Way {
    BuiltIn,
    System,
    Refused,
}
use Way::{BuiltIn, Refused, System};

fn fleet(nodes: usize) -> Rig {
    Rig::new(Shape { nodes, ssh: true, backends: Some(PAIR.into()), ..Shape::default() })
}

/// Tries each set-up: lines for the node in the ssh config, and lines for its sshd.
fn agrees_with_ssh(rig: &Rig, setups: &[(&str, &str, Way)]) {
    let node = &rig.nodes[0];
    let files = [rig.folder.join("ssh_config"), node.folder.join("sshd_config")];
    let [config, sshd_config] = files.each_ref().map(|file| fs::read_to_string(file).unwrap());
    let filled = |text: &str| text.replace("{lab}", &rig.folder.to_string_lossy());
    let mut wrong = Vec::new();
    for (client, server, expected) in setups {
        let own = format!(
            "Host haproxy-*\n{}\nProxyJump none\nHost *\nUpdateHostKeys no\nBatchMode yes",
            filled(client)
        );
        let rest = if client.contains("IdentityFile") {
            config.replace("user_key", "absent")
        } else {
            config.clone()
        };
        fs::write(&files[0], format!("{own}\n{rest}")).unwrap();
        fs::write(&files[1], &sshd_config).unwrap();
        reconfigure_sshd(node, &filled(server));
        let ssh = rig
            .program("ssh")
            .env("KEYS", &rig.folder)
            .args(["-F", "ssh_config", &node.name, "true"])
            .output()
            .unwrap();
        assert_eq!(ssh.status.success(), *expected != Refused, "ssh itself, {client} / {server}: {ssh:?}");
        let ran = Running::start(rig.command("status").env("KEYS", &rig.folder)).finish();
        let way = match ran.code {
            Some(0) if ran.all.contains(STANDS_IN) => System,
            Some(0) => BuiltIn,
            _ => Refused,
        };
        wrong.extend(
            (way != *expected)
                .then(|| format!("{client} / {server}: {way:?}, not {expected:?}\n{}", ran.all)),
        );
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn every_form_of_jump_and_path_is_taken() {
    let rig = fleet(1);
    let (port, me) = (rig.relay.as_ref().unwrap().port, sh(&rig.folder, "id -un").trim().to_owned());
    rig.prefer_in_ssh_config(&format!("Host gate-haproxy-*\n Port {port}\nHost *"));
    // The lab's config sends every name, `::1` too, to 127.0.0.1.
    let jumps = [
        format!("ProxyJump [::1]:{port}"),
        format!("ProxyJump {me}@127.0.0.1:{port}"),
        format!("ProxyJump ssh://{me}@bastion:{port},[::1]:{port},bastion"),
        "ProxyJump gate-%n".into(),
    ];
    let mut setups: Vec<_> = jumps.iter().map(|jump| (jump.as_str(), "", BuiltIn)).collect();
    setups.extend([
        ("IdentityFile ${KEYS}/user_key", "", BuiltIn),
        ("IdentityFile {lab}/%C\nIdentityFile {lab}/user_key", "", System),
        ("ProxyCommand nc -F %h %p\nProxyUseFdpass yes", "", System),
        ("BindAddress 127.0.0.2", "AllowUsers *@127.0.0.2", System),
        ("AddressFamily inet6", "", Refused),
    ]);
    agrees_with_ssh(&rig, &setups);

    // No such account exists, so the bastion's log shows who it was asked for.
    rig.prefer_in_ssh_config("Host haproxy-*\n AddressFamily any\n ProxyJump a@b.example@bastion");
    rig.run("status").exits(4).says("permission denied for a@b.example");
    assert!(sh(&rig.folder, "cat bastion/sshd.log").contains("Invalid user a@b.example "));
}

#[test]
fn algorithms_are_those_that_the_config_and_the_server_share() {
    let rig = fleet(1);
    sh(&rig.folder, "ssh-keygen -q -t rsa -b 2048 -N '' -f rsa; cat rsa.pub >> authorized_keys");
    agrees_with_ssh(
        &rig,
        &[
            ("", "KexAlgorithms ecdh-sha2-nistp256", BuiltIn),
            ("", "Ciphers aes128-gcm@openssh.com", BuiltIn),
            ("", "KexAlgorithms sntrup761x25519-sha512@openssh.com", System),
            ("", "Ciphers aes128-ctr\nMACs umac-128-etm@openssh.com", System),
            ("KexAlgorithms sntrup761x25519-sha512@openssh.com", "", System),
            (
                "IdentityFile {lab}/rsa\nPubkeyAcceptedAlgorithms rsa-sha2-256",
                "PubkeyAcceptedAlgorithms rsa-sha2-256",
                BuiltIn,
            ),
            ("KexAlgorithms ecdh-sha2-nistp384", "KexAlgorithms curve25519-sha256", Refused),
            ("Ciphers aes256-gcm@openssh.com", "Ciphers aes128-ctr", Refused),
            ("MACs hmac-sha2-512", "Ciphers aes128-ctr\nMACs hmac-sha2-256", Refused),
            ("HostKeyAlgorithms rsa-sha2-512", "", Refused),
            ("PubkeyAcceptedAlgorithms rsa-sha2-512", "", Refused),
            ("PubkeyAuthentication no", "", Refused),
        ],
    );
}

#[test]
fn no_setting_that_narrows_trust_is_ignored() {
    let rig = fleet(1);
    sh(
        &rig.folder,
        "ssh-keygen -q -t rsa -b 2048 -N '' -f rsa; ssh-keygen -q -t ed25519 -N '' -f ca; ssh-keygen -q -k -f krl host_key.pub
        ssh-keygen -q -s ca -h -I node -n 127.0.0.1 host_key.pub; echo \"@cert-authority * $(cat ca.pub)\" > authorities
        echo \"@revoked * $(cat host_key.pub)\" > revoked; echo \"* $(cat rsa.pub)\" > rsa_hosts",
    );
    let (certified, rsa) = ("HostCertificate {lab}/host_key-cert.pub", "HostKey {lab}/rsa");
    agrees_with_ssh(
        &rig,
        &[
            ("RevokedHostKeys {lab}/ca.pub", "", System),
            ("RevokedHostKeys {lab}/host_key.pub", "", Refused),
            ("RevokedHostKeys {lab}/krl", "", Refused),
            ("UserKnownHostsFile /dev/null\nKnownHostsCommand /bin/cat {lab}/known_hosts", "", System),
            ("KnownHostsCommand /bin/cat {lab}/revoked", "", Refused),
            ("UserKnownHostsFile /dev/null\nNoHostAuthenticationForLocalhost yes", "", System),
            ("UserKnownHostsFile {lab}/authorities", certified, BuiltIn),
            ("UserKnownHostsFile {lab}/authorities\nCASignatureAlgorithms rsa-sha2-512", certified, Refused),
            ("UserKnownHostsFile {lab}/rsa_hosts", rsa, BuiltIn),
            (
                "UserKnownHostsFile {lab}/rsa_hosts\nIgnoreUnknown RequiredRSASize\nRequiredRSASize 3072",
                rsa,
                Refused,
            ),
        ],
    );
}

#[test]
fn a_bastion_that_needs_the_system_client_is_noted_once_and_the_hold_is_kept() {
    let rig = fleet(2);
    rig.prefer_in_ssh_config("Host bastion\n RevokedHostKeys /dev/null");
    rig.ok("doctor").says(STANDS_IN).says("RevokedHostKeys is set");
    let watcher = rig.spawn(&format!("maint a --watch --parallel-zones {AT_ONCE}"));
    watcher.wait_for("watch by");
    rig.relay.as_ref().unwrap().cut();
    rig.nodes[1].reload().unwrap();
    watcher.wait_for("haproxy-main-02: REPAIRED");
    assert_eq!(watcher.output().matches(STANDS_IN).count(), 1);
}

#[test]
fn proxy_commands_ask_on_the_terminal_one_at_a_time() {
    let rig = fleet(2);
    sh(&rig.folder, "cp user_key locked; ssh-keygen -q -p -a 1 -N sesame -f locked");
    let lab = rig.folder.display();
    let config = fs::read_to_string(rig.folder.join("ssh_config")).unwrap();
    fs::write(rig.folder.join("gate"), config.replace("user_key", "locked")).unwrap();
    rig.prefer_in_ssh_config(&format!("Host haproxy-*\n ProxyCommand ssh -F {lab}/gate -W %h:%p bastion"));
    let mut terminal = Terminal::open(&rig, "status");
    terminal.answer("Enter passphrase", "sesame");
    let accepted = || sh(&rig.folder, "cat bastion/sshd.log").matches("Accepted publickey").count();
    until("the first proxy is in", || accepted() == 1);
    terminal.answer("Enter passphrase", "sesame").shows("2 of 2 nodes read").exits(0);
}

#[test]
fn an_agents_key_that_is_bound_to_destinations_logs_in_there_and_nowhere_else() {
    let rig = Rig::new(Shape { nodes: 1, ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    let _agent = Agent::install(&rig, "ed25519");
    let bind_to = |host_key: &str| {
        sh(
            &rig.folder,
            &format!(
                "export SSH_AUTH_SOCK=agent.sock; ssh-add -D; rm -f token token.pub; ssh-keygen -q -t ed25519 -N '' -f token
                echo lb $(cat {host_key}) > names; ssh-add -q -H names -h lb token; rm token; cp token.pub authorized_keys"
            ),
        )
    };
    bind_to("host_key.pub");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1]);
    bind_to("user_key.pub");
    rig.run("verify C").exits(4).says("is bound to other hosts");
}
