//! `doctor` finds what would stop a run.

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::support::{
    servers::{Etcd, http},
    *,
};

#[test]
fn it_sees_that_etcd_is_full() {
    let rig = Rig::with(1, PAIR);
    let etcd = Etcd::start_with(&rig, 1, "http", &["--quota-backend-bytes", "2000000"]);
    rig.ok("doctor");
    let put = format!(r#"{{"key": "eA==", "value": "{}"}}"#, STANDARD.encode([0; 200_000]));
    until("etcd is full", || http(etcd.members[0].0, "/v3/kv/put", Some(&put)).contains("space exceeded"));
    rig.run("doctor").exits(4).says("alarm disarm");
}

#[test]
fn it_sees_a_dead_prometheus_and_a_hook_whose_program_is_missing() {
    let rig = Rig::with(1, PAIR);
    rig.ok("doctor").says("each hook's first command is there");
    let (inventory, dead) = (std::fs::read_to_string(rig.inventory()).unwrap(), rig.ports.take().unwrap());
    rig.edit_inventory(|text| format!("{text}\n[prometheus]\nurl = 'http://127.0.0.1:{dead}'"));
    rig.run("doctor").exits(4).says("every --gate-query fails");
    rig.edit_inventory(|_| inventory.replace("pause_config = '", "pause_config = 'no-such-program && "));
    rig.run("doctor").exits(4).says("the hook pause_config needs `no-such-program`");
    assert!(rig.nodes_with_file("chef-paused").is_empty());
}

#[test]
fn it_names_the_nodes_that_differ_from_their_role() {
    let rig = Rig::with(3, PAIR);
    rig.ok("doctor").never_says("differs");
    reconfigure(&rig.nodes[1], "server b ", "server other ");
    let findings = rig.ok("doctor --json").json().remove(0).to_string();
    assert_eq!(findings.matches("differs").count(), 1, "{findings}");
    rig.ok("doctor")
        .says("differs from the other main nodes: lacks web/b, has web/other")
        .says(&rig.nodes[1].name);
}

#[test]
fn no_output_has_the_password_of_a_url() {
    let rig = Rig::with(3, PAIR);
    let (inventory, dead) = (std::fs::read_to_string(rig.inventory()).unwrap(), rig.ports.take().unwrap());
    let url = format!("http://op:hunter2@127.0.0.1:{dead}/");
    for section in [
        format!("[store]\netcd = ['{url}']"),
        format!("[prometheus]\nurl = 'http://127.0.0.1:{dead}'\nproxy = '{url}'"),
        format!(
            "[prometheus]\nurl = '{url}'\n[notify]\nwebhook = '{url}'\n[alertmanager]\nurl = '{url}'\nnode_label = 'a'"
        ),
        format!("[prometheus]\nurl = '{url}"),
        format!("[prometheus]\nurl = ['{url}']"),
        "[prometheus]\nurl = 'htp://op:hunter2@[bad'".into(),
    ] {
        rig.edit_inventory(|_| format!("{inventory}\n{section}\n"));
        for command in
            ["doctor", "doctor --json", "maint a --change C --gate-query up --gate-timeout 0 --yes"]
        {
            let ran = rig.run(&format!("{command} --timeout 1s")).never_says("hunter2");
            assert_ne!(ran.code, Some(0), "{section}");
        }
    }
}
