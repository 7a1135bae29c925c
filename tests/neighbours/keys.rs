//! Keys that never leave their token: OpenSSH's software FIDO authenticator, and SoftHSM.

use std::os::unix::net::UnixStream;

use crate::support::*;

const FIDO: &str = "/usr/lib/openssh/regress/misc/sk-dummy/sk-dummy.so";
const HSM: &str = "/usr/lib/softhsm/libsofthsm2.so";

/// Three nodes whose only key is the one that `make` leaves in an agent and in `token.pub`.
fn behind(make: &str) -> (Rig, Running) {
    let rig = Rig::new(Shape { nodes: 3, ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    let (socket, hsm) = (rig.folder.join("agent.sock"), rig.folder.join("hsm.conf"));
    let agent = Running::start(
        rig.program("ssh-agent")
            .env("SOFTHSM2_CONF", &hsm)
            .args(["-D", "-P", "/usr/lib/*", "-a"])
            .arg(&socket),
    );
    until("the agent listens", || UnixStream::connect(&socket).is_ok());
    sh(
        &rig.folder,
        &format!(
            "export SSH_AUTH_SOCK={socket:?} SOFTHSM2_CONF={hsm:?}; {make}; cp token.pub authorized_keys"
        ),
    );
    edit(&rig.folder.join("ssh_config"), |text| {
        text.replace("user_key", "token.pub")
            .replace("IdentityAgent none", &format!("IdentityAgent {}", socket.display()))
    });
    (rig, agent)
}

fn drains_and_restores(rig: &Rig) {
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    assert!(rig.nodes.iter().all(|node| clients::landings(node, "") == clients::only([Origin::C])));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

fn one_signature_is_enough(rig: &Rig) {
    rig.ok("doctor").says("costs 4 signatures");
    sh(&rig.folder, "echo cert-authority $(cat token.pub) > authorized_keys");
    rig.edit_inventory(|text| text.replace("[ssh]\n", "[ssh]\nsession_certificate = true\n"));
    rig.ok("doctor").says("costs 1 signature ");
    drains_and_restores(rig);
}

#[test]
fn a_fido_key_logs_in_and_signs_a_session_certificate() {
    for kind in ["ed25519-sk", "ecdsa-sk"] {
        let (rig, _agent) = behind(&format!(
            "ssh-keygen -q -t {kind} -w {FIDO} -N '' -f token; ssh-add -q -S {FIDO} token; rm token"
        ));
        drains_and_restores(&rig);
        one_signature_is_enough(&rig);
    }
}

#[test]
fn a_pkcs11_key_logs_in_and_signs_a_session_certificate() {
    let (rig, _agent) = behind(&format!(
        r#"mkdir tokens; echo "directories.tokendir = $PWD/tokens" > hsm.conf
        softhsm2-util --init-token --free --label t --pin 1234 --so-pin 1234
        openssl genpkey -algorithm RSA -out key.pem
        softhsm2-util --import key.pem --token t --label k --id 01 --pin 1234
        printf '#!/bin/sh\necho 1234\n' > pin; chmod +x pin
        SSH_ASKPASS=$PWD/pin SSH_ASKPASS_REQUIRE=force ssh-add -q -s {HSM}; ssh-add -L > token.pub"#
    ));
    drains_and_restores(&rig);
    one_signature_is_enough(&rig);
}
