//! The real binary against real haproxy, sshd, etcd and Prometheus on loopback. A program that
//! is missing fails its tests.

mod addresses;
mod approvals;
mod capacity;
mod checks_before;
mod counters;
mod deploy_commands;
mod deploys;
mod discovered_machines;
mod doctor;
mod drains;
mod error_gate;
mod etcd_gateway;
mod etcd_quorum;
mod evacuate;
mod first_steps;
mod fresh_checks;
mod guards;
mod health;
mod history;
mod imports;
mod journal;
mod late_writes;
mod log;
mod login_shells;
mod long_runs;
mod lost_journals;
mod manual;
mod maps;
mod moving_fleet;
mod narrow_reads;
mod new_configs;
mod node_commands;
mod notify;
mod odd_rows;
mod one_screen;
mod pin_doctor;
mod pin_fields;
mod pins;
mod pods;
mod pool;
mod query_gate;
mod reach;
mod real_size;
mod restore;
mod rollout;
mod rolls;
mod runbook_plans;
mod runbooks;
mod screen;
mod shifts;
mod shutdown;
mod side_by_side;
mod silences;
mod slow_reloads;
mod ssh;
mod ssh_setups;
mod stock_machines;
mod store;
mod sudo;
mod support;
mod turning_back;
mod upgrade;
mod watch;
mod ways_on;
mod weights;
mod weights_that_work;
mod whole_jobs;

#[test]
fn a_short_fault_soak_leaves_no_wrong_state() {
    let soak = support::soak::run(1, 30);
    assert!(
        soak.injected.len() >= 5 && soak.exits[&Some(0)] == 3 * soak.cycles,
        "{:?} {:?}",
        soak.injected,
        soak.exits
    );
}
