//! One roll, by hafleet and by Ansible with `serial` and its haproxy module.

use std::{fs, time::Duration};

use crate::{seconds, setting, support::*};

/// Ansible's rolling-upgrade pattern. The command is `true`, and no server has a check.
const PLAYBOOK: &str = "
- hosts: machines
  serial: 1
  gather_facts: false
  connection: local
  tasks:
    - community.general.haproxy: {state: disabled, host: '{{ inventory_hostname }}', socket: '{{ hostvars[item].socket }}'}
      delegate_to: '{{ item }}'
      connection: ssh
      loop: '{{ groups.nodes }}'
    - raw: 'true'
    - community.general.haproxy: {state: enabled, host: '{{ inventory_hostname }}', socket: '{{ hostvars[item].socket }}'}
      delegate_to: '{{ item }}'
      connection: ssh
      loop: '{{ groups.nodes }}'
";

pub fn run() {
    let machines = Vec::from_iter((1..=setting("ROLL_MACHINES", 12)).map(|at| format!("m{at:02}")));
    let servers: String =
        machines.iter().zip(1..).map(|(name, at)| format!(" server {name} 127.0.2.{at}:80\n")).collect();
    let backends = Some(format!("backend web\n{servers}backend api\n{servers}"));
    let rig = Rig::new(Shape {
        nodes: 23,
        ssh: true,
        delay: Duration::from_millis(80),
        backends,
        ..Shape::default()
    });
    let folder = rig.folder.display();
    let nodes: String = rig
        .nodes
        .iter()
        .map(|node| format!("{} socket={}/admin.sock\n", node.name, node.folder.display()))
        .collect();
    fs::write(rig.folder.join("hosts"), format!("[machines]\n{}\n[nodes]\n{nodes}", machines.join("\n")))
        .unwrap();
    fs::write(rig.folder.join("roll.yml"), PLAYBOOK).unwrap();
    // Ansible at its best: pipelining, connections that persist, and a quick key exchange.
    let settings = format!(
        "[defaults]\ninventory = hosts\ninterpreter_python = /usr/bin/python3\nremote_tmp = {folder}/tmp\n[ssh_connection]\npipelining = true\n\
         control_path_dir = {folder}/control\nssh_args = -F {folder}/ssh_config -o ControlMaster=auto -o ControlPersist=5m -o KexAlgorithms=curve25519-sha256\n"
    );
    fs::write(rig.folder.join("ansible.cfg"), settings).unwrap();

    let baseline = rig.states();
    let timed = |work: &dyn Fn()| {
        let took = seconds(work);
        // Every row has been out and back if its state has changed since the run began.
        let changed = |node: &LabNode, row: &String| {
            state_column(node, row, "srv_time_since_last_change").parse::<f64>().unwrap() <= took + 1.0
        };
        assert!(
            rig.states() == baseline
                && baseline[&rig.nodes[0].name].keys().all(|row| changed(&rig.nodes[22], row))
        );
        took
    };
    let line = "roll 'm*' --drain 0 --run true --yes";
    let roll = || timed(&|| drop(rig.ok(line)));
    if let Some(other) = crate::beside(&rig) {
        let pairs = (0..setting("RUNS", 3)).map(|_| (roll(), timed(&|| other(line))));
        let (ours, theirs) = pairs.unzip();
        return println!(
            "hafleet {:.1} s, the one beside it {:.1} s",
            crate::median(ours),
            crate::median(theirs)
        );
    }
    let ours = roll();
    let theirs = timed(&|| {
        drop(lab::run(rig.program("ansible-playbook").arg("roll.yml").env("LC_ALL", "C.UTF-8")).unwrap())
    });
    println!(
        "{} machines, 23 nodes, 80 ms: hafleet {ours:.1} s, Ansible {theirs:.0} s ({:.0} times)",
        machines.len(),
        theirs / ours
    );
}

/// Default flags, so one machine at a time, on three nodes with no traffic.
pub fn long() {
    println!("| Machines | Processor time | Journal |\n|---|---|---|");
    let [short, long] = [50, 500].map(|machines| {
        let server = |at: u32| format!(" server m{at:03} 127.0.{}.{}:80\n", 2 + at / 250, 1 + at % 250);
        let rig = Rig::with(3, &format!("backend web\n{}", String::from_iter((0..machines).map(server))));
        let took = crate::cpu_of(&rig, "roll 'web/*' --change R --run 'echo ran >> log' --yes");
        assert_eq!(rig.logged().len(), machines as usize);
        println!(
            "| {machines} | {took:.2} s | {} KB |",
            fs::metadata(rig.journal("R")).unwrap().len() / 1024
        );
        took
    });
    println!("\n{:.1} times", long / short);
}
