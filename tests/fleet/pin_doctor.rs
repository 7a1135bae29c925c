//! `doctor` says that pins can work exactly when a pin survives a reload.

use std::fs;

use crate::support::*;

#[test]
fn doctor_follows_each_backend_to_its_defaults() {
    let rig = Rig::new(Shape { nodes: 1, pins: true, backends: Some(PAIR.into()), ..Shape::default() });
    let node = &rig.nodes[0];
    let original = fs::read_to_string(node.folder.join("haproxy.cfg"))
        .unwrap()
        .replace("defaults\n", "defaults first\n");
    let (load, folder) = ("load-server-state-from-file", node.folder.display());
    sh(&node.folder, "mkdir other; ln -s . link");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let (web, file) = ("backend web", &format!("  server-state-file {folder}/"));
    for (old, new, works) in [
        (web, "defaults\n mode http\nbackend web".into(), false),
        (web, "defaults second\n mode http\nbackend web from first".into(), true),
        (web, "defaults second from first\nbackend web".into(), true),
        (
            web,
            format!("defaults second from first\n {load} none\ndefaults from first\nbackend web from second"),
            false,
        ),
        (web, format!("backend web\n {load} local"), false),
        (web, format!("defaults\n mode http\nbackend empty\nbackend web\n {load} global # pins"), true),
        (
            web,
            format!("defaults\n mode http\n.if defined(UNSET)\n {load} global\n.endif\nbackend web"),
            false,
        ),
        (file, format!("{file}other/"), false),
        (file, format!("server-state-base {folder}/link\n server-state-file "), true),
    ] {
        node.edit_config(|_| original.replace(&format!("\n{old}"), &format!("\n{new}"))).unwrap();
        lab::run(
            rig.program(lab::program("haproxy").unwrap())
                .args(["-c", "-f"])
                .arg(node.folder.join("haproxy.cfg")),
        )
        .expect(&new);
        node.reload().unwrap();
        assert_eq!(rig.bits("web/a"), [u8::from(works)], "HAProxy itself, with {new}");
        let said = rig.ok("doctor").all;
        assert_eq!(said.contains("pins can work"), works, "{new}\n{said}");
    }
}

#[test]
fn doctor_reads_a_folder_of_configs_in_haproxys_order_and_names_the_backend() {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().display();
    fs::create_dir(home.path().join("conf.d")).unwrap();
    let backend = |name| format!("backend {name}\n server a 127.0.0.1:1\n");
    let loads = "defaults\n load-server-state-from-file global\n";
    for (name, text) in [
        (
            "main.cfg",
            format!(
                "global\n stats socket {folder}/admin.sock level admin\n server-state-file {folder}/state\n{loads}"
            ),
        ),
        ("conf.d/B.cfg", backend("early") + "defaults\n"),
        ("conf.d/B.cfg.bak", loads.into()),
        ("conf.d/a.cfg", backend("late")),
        ("state", "1\n".into()),
        (
            "fleet.toml",
            format!(
                "name = 'f'\n[[nodes]]\nname = 'lb'\nzone = 'z'\nvia = 'direct'\nsocket = 'admin.sock'\nstate_file = '{folder}/state'\n"
            ),
        ),
    ] {
        fs::write(home.path().join(name), text).unwrap();
    }
    let _haproxy = Running::start(
        isolated(lab::program("haproxy").unwrap(), home.path()).args(words("-db -f main.cfg -f conf.d")),
    );
    until("HAProxy listens", || home.path().join("admin.sock").exists());
    let doctor = Running::start(isolated(HAFLEET, home.path()).args(words("-i fleet.toml doctor")));
    doctor.finish().exits(0).says("is not loaded for late, so");
}
