//! Nodes that lack socat, an admin socket or sshd.

use std::fs;

use crate::support::*;

/// Takes `a` out, reloads every node under a watcher, and puts `a` back.
fn out_held_through_a_reload_and_back(rig: &Rig, flags: &str) -> Ran {
    let nodes = rig.nodes.len();
    rig.ok(&format!("maint a --change C {flags} {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), vec![1; nodes]);
    let watcher = rig.watcher("C", "");
    rig.nodes.iter().for_each(|node| node.reload().unwrap());
    watcher.wait_for_many("new worker", nodes);
    assert_eq!(rig.bits("web/a"), vec![1; nodes]);
    rig.ok("verify C");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), vec![0; nodes]);
    watcher.finish().exits(0)
}

fn with_programs(programs: &str) -> Rig {
    Rig::with_only(
        programs,
        Shape { nodes: 2, sshd: "AllowStreamLocalForwarding no".into(), ..Shape::default() },
    )
}

#[test]
fn with_nc_and_no_socat_a_hold_lasts_through_a_reload() {
    let rig = with_programs("sh");
    rig.run("doctor").exits(4).says("install socat or netcat-openbsd");
    sh(&rig.folder, "ln -s $(command -v nc.openbsd) bin/nc");
    rig.ok("doctor").says("the socket is reached through nc\n").says("the master socket answers");
    out_held_through_a_reload_and_back(&rig, "").says("REPAIRED 1 row after reload");

    let relays = format!("pgrep -c -f '^nc -N -U {}/' || true", rig.folder.display());
    until("no nc is left on a socket", || sh(&rig.folder, &relays).trim() == "0");
    rig.nodes[0].stop().unwrap();
    rig.run("status").exits(4).says("nothing listens on");
    sh(&rig.folder, "ln -s $(command -v socat) bin");
    rig.run("doctor").exits(4).says("through socat");
}

#[test]
fn with_only_perl_a_hold_lasts_through_a_reload() {
    let rig = master_only(with_programs("sh perl ps"));
    rig.ok("doctor").says("is reached through perl\n");
    out_held_through_a_reload_and_back(&rig, "").says("REPAIRED 1 row after reload");
    let relays = format!("pgrep -c -f '^perl .* {}/' || true", rig.folder.display());
    until("no perl is left on a socket", || sh(&rig.folder, &relays).trim() == "0");
}

/// The lab's own admin sockets stay, to judge by. The inventory does not name them.
fn master_only(rig: Rig) -> Rig {
    rig.without_keys(&["socket"]);
    rig.edit_inventory(|text| text.replace("[defaults]", "[defaults]\nsocket = \"master\""));
    assert!(!fs::read_to_string(rig.inventory()).unwrap().contains("admin.sock"));
    rig
}

#[test]
fn with_only_a_master_socket_a_hold_lasts_through_a_reload() {
    for (rig, route) in [(Rig::with(2, PAIR), "directly"), (with_programs("sh nc ps"), "through nc")] {
        let rig = master_only(rig);
        rig.ok("doctor").says(&format!("master socket, which carries every command, is reached {route}"));
        out_held_through_a_reload_and_back(&rig, "--drain 1s").says("REPAIRED 1 row after reload");
    }
}

#[test]
fn with_only_a_master_socket_sessions_are_cut_pins_hold_and_a_node_is_shut_down() {
    let backends = format!("{PAIR}backend many\n server-template s 600 {{b}}\n server keep {{c}}\n");
    let shape = Shape { nodes: 3, ssh: true, pins: true, backends: Some(backends), ..Shape::default() };
    let rig = master_only(Rig::new(shape));
    let (baseline, node) = (rig.states(), &rig.nodes[0]);
    let requests = [(); 2].map(|()| rig.hold_request(node.port, ""));
    let flags = "-z b --change C --drain 200ms --cut-sessions --allow concentration";
    rig.ok(&format!("maint a 'many/s*' {flags} {AT_ONCE}"));
    until("a's request is cut", || requests.iter().filter(|request| is_open(request)).count() == 1);
    rig.origins.release();
    node.reload().unwrap();
    assert_eq!(node.states().unwrap().values().filter(|bits| **bits & 1 == 1).count(), 601);

    rig.edit_inventory(|text| text.replace("leave_rotation", "# leave").replace("join_rotation", "# join"));
    rig.ok(&format!("shutdown -z b --change C {AT_ONCE}"));
    assert!(node.states().is_err());
    rig.ok("verify C");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert!(rig.states() == baseline && rig.has_no_pins());
}

#[test]
fn a_master_that_does_not_answer_is_not_taken_for_a_stopped_one() {
    let rig = master_only(Rig::with(1, PAIR));
    let node = &rig.nodes[0];
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    node.edit_config(|config| config + "nonsense\n").unwrap();
    node.signal("USR2").unwrap();
    watcher.wait_for("a reload failed");
    rig.ok("verify C");
    watcher.stop("TERM").never_says("REPAIRED");

    sh(&node.folder, "mv master.sock away.sock");
    rig.run("status --timeout 500ms").exits(4).says("HAProxy is running").never_says("nothing listens");
    sh(&node.folder, "mv away.sock master.sock");
    node.stop().unwrap();
    rig.run("status").exits(4).says("nothing listens");
}

fn through_exec(rig: Rig, script: &str) -> Rig {
    rig.script("into", &format!("cd \"${{0%/*}}/$1\" || exit; shift\n{script}"));
    rig.edit_inventory(|text| {
        text.replace("via = \"direct\"", "via = \"exec\"\nexec = [\"./into\", \"{name}\"]")
    });
    rig
}

/// Cuts every stream after two to four seconds, and one a second within its first bytes. It always exits 0.
const CUTTER: &str = r#"
random() { echo $(($(od -An -N2 -tu2 /dev/urandom) % $1)); }
bytes=1000000000
if mkdir "second-$(date +%s)" 2>/dev/null; then bytes=$((1 + $(random 80) * $(random 80))); fi
mkfifo "out-$$"; exec 3<&0
"$@" <&3 >"out-$$" 2>/dev/null &
timeout "$((2 + $(random 2))).$(random 10)" stdbuf -o0 head -c $bytes <"out-$$"
if kill -0 $! 2>/dev/null; then echo "$bytes" >>../cuts; fi
exit 0"#;

#[test]
fn through_an_exec_command_whose_stream_is_cut_at_random_a_hold_lasts_through_a_reload() {
    for pins in [false, true] {
        let shape = Shape { nodes: 2, pins, backends: Some(PAIR.into()), ..Shape::default() };
        let rig = through_exec(Rig::new(shape), CUTTER);
        let cuts = || fs::read_to_string(rig.folder.join("cuts")).unwrap_or_default().lines().count();
        out_held_through_a_reload_and_back(&rig, "--pause-config");
        assert!(rig.has_no_pins() && rig.nodes_with_file("chef-paused").is_empty());

        rig.ok(&format!("maint a --change D {AT_ONCE}"));
        let (watcher, before) = (rig.watcher("D", ""), cuts());
        until("the watcher's streams have been cut", || cuts() >= before + 8);
        watcher.stop("TERM").never_says("new worker").never_says("REPAIRED");
    }
}

#[test]
fn through_an_exec_command_a_node_is_shut_down_and_doctor_names_what_is_wrong() {
    let rig = master_only(through_exec(Rig::with(3, PAIR), "exec sh -c \"$*\""));
    rig.ok("doctor").says("/into` and socat");
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    assert!(rig.nodes[0].states().is_err());
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0; 3]);

    rig.script("into", "shift; exec \"$@\" </dev/null");
    rig.run("doctor").exits(4).says("does it pass its input on (-i)?");
    rig.script("into", "echo 'dial tcp: connect: Connection refused' >&2; exit 1");
    rig.run("doctor").exits(4).says("did not reach the node: dial tcp").never_says("nothing listens");
    rig.run(&format!("maint a {AT_ONCE}")).exits(3);
}

/// With the file `catch`, it keeps back the first write, as a frozen link would, and its stream outlives hafleet.
const FREEZER: &str = r#"
if [ ! -e catch ]; then exec "$@"; fi
exec 3<&0
setsid sh -c '
while IFS= read -r line; do
    case $line in *"set server"*)
        rm catch; touch caught
        while [ -e caught ]; do sleep 0.1; done
        (trap "" PIPE; printf "%s\n" "$line"); touch thawed; exit;;
    esac
    printf "%s\n" "$line"
done | "$@"' sh "$@" <&3 &
wait"#;

#[test]
fn a_write_that_is_stuck_on_its_way_to_a_master_cannot_land_after_the_run_is_done() {
    let rig = master_only(through_exec(Rig::with(1, "backend web\n server a {b}\n server b {c}\n"), FREEZER));
    let node = &rig.nodes[0];
    sh(&node.folder, "touch catch");
    let first = rig.spawn(&format!("maint a --change C {AT_ONCE}"));
    until("its write is on its way", || node.folder.join("caught").exists());
    first.stop("KILL");
    rig.ok(&format!("restore C {AT_ONCE}")).says("waiting until an earlier write can no longer land");
    sh(&node.folder, "rm caught");
    until("the write has been let go", || node.folder.join("thawed").exists());
    let relays = format!("pgrep -c -f '^socat .*{}/' || true", node.folder.display());
    until("no relay is left to carry it", || sh(&rig.folder, &relays).trim() == "0");
    assert_eq!(rig.bits("web/a"), [0]);
}
