//! `--gate-query` against a real Prometheus.

use std::fs;

use crate::support::*;

/// Prometheus, named in the inventory, with two series for each of a few metrics.
fn prometheus(rig: &Rig, more_config: &str) -> Running {
    let metrics =
        [("calm", ["0", "0.001"]), ("err", ["0.001", "0.9"]), ("load", ["50", "2"]), ("idle", ["0", "NaN"])];
    let rule = |(name, values): (&str, [&str; 2])| {
        [0, 1]
            .map(|at| format!("{{record: {name}, expr: 'vector({})', labels: {{at: 'n{at}'}}}}", values[at]))
            .join(",")
    };
    fs::write(
        rig.folder.join("rules.yml"),
        format!("groups: [{{name: g, rules: [{}]}}]", metrics.map(rule).join(",")),
    )
    .unwrap();
    let config = format!("global: {{evaluation_interval: 200ms}}\nrule_files: [rules.yml]\n{more_config}");
    fs::write(rig.folder.join("prometheus.yml"), config).unwrap();
    let port = rig.ports.take().unwrap();
    let mut command = rig.program(lab::program("prometheus").unwrap());
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
    let running = Running::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")));
    until("the rules have run", || servers::http(port, "/api/v1/query?query=idle", None).contains("NaN"));
    rig.edit_inventory(|text| format!("{text}\n[prometheus]\nurl = \"http://127.0.0.1:{port}\"\n"));
    running
}

/// Runs a gated step and undoes it.
fn gated(rig: &Rig, change: usize, query: &str) -> Ran {
    let mut command = rig.command(&format!("maint a --change G{change} --gate-timeout 0 {AT_ONCE}"));
    let ran = Running::start(command.args(["--gate-query", query])).finish();
    assert_eq!(rig.bits("web/a"), [u8::from(ran.code == Some(0))], "{query}");
    rig.ok(&format!("restore G{change} --gate-query 1 {AT_ONCE}"));
    ran
}

#[test]
fn a_comparison_must_hold_for_every_series() {
    let rig = Rig::with(1, "backend web\n server a {b}\n server b {c}\n");
    let _prometheus = prometheus(&rig, "");
    let table = [
        ("err < 0.01", false),
        ("calm < 0.01", true),
        ("max(calm{at!=\"n1\"})<=0 # or > 1", true),
        ("(0.01 > err)", false),
        ("err < bool 0.01", false),
        ("idle < 1", false),
        ("idle != 1", false),
        ("missing < 1", false),
        ("calm < on(at) load", true),
        ("calm < 0.01 and err < 0.01", false),
        ("calm < bool 0.01 AND err < bool 0.01", false),
        ("calm{at='n0'} < 0.01 and on(at) err < 0.01", true),
        ("err < bool 0.01 and load > 10", true),
        ("err < 0.01 unless load < 10", true),
        ("err < 0.01 or load < 10", true),
        ("err < 0.01 or load > 10", false),
        ("err < 0.01 or on() vector(1)", false),
        ("max(err) < 0.01 or vector(1)", false),
        ("err < 0.01 or load > 99 or load < 10", true),
        ("err < 0.01 or load > 99 or load > 10", false),
        ("load and err < 0.01", false),
        ("load and calm < 0.01", true),
        ("missing < 1 or absent(missing)", true),
        ("load > 10 < 100", false),
        ("count(load > 10) >= 1", true),
        ("absent(calm > 0.01)", true),
        ("(err < 0.01)[1s:100ms]", false),
        ("vector(+Inf)", false),
        ("load / 0 > 1", false),
    ];
    let wrong = table.iter().enumerate().filter_map(|(at, (query, passes))| {
        let ran = gated(&rig, at, query);
        let right = if *passes {
            ran.code == Some(0)
        } else {
            ran.code == Some(4) && ran.all.contains("` returned ")
        };
        (!right).then(|| format!("{query}: {}", ran.all.lines().last().unwrap_or_default()))
    });
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn partial_data_does_not_pass() {
    let rig = Rig::with(1, "backend web\n server a {b}\n server b {c}\n");
    let dead = rig.ports.take().unwrap();
    let _prometheus =
        prometheus(&rig, &format!("remote_read: [{{url: 'http://127.0.0.1:{dead}/', read_recent: true}}]"));
    gated(&rig, 0, "calm < bool 0.01").exits(4).says("may have partial data");
}

#[test]
fn a_tenants_header_a_query_and_a_proxy_are_used_and_a_refusal_is_quoted() {
    let rig = Rig::with(1, "backend web\n server a {b}\n server b {c}\n");
    let _prometheus = prometheus(&rig, "");
    let inventory = fs::read_to_string(rig.inventory()).unwrap();
    let (without, real) = inventory.split_once("url = \"http://").unwrap();
    let (port, dead) = (rig.ports.take().unwrap(), rig.ports.take().unwrap());
    let gateway = format!(
        "listen gateway\n mode http\n bind 127.0.0.1:{port}\n \
         http-request return status 401 content-type text/plain string 'no org id' unless {{ hdr(x-scope-orgid) edge }}\n \
         http-request return status 403 content-type text/plain string 'no key' unless {{ urlp(key) 1 }}\n \
         http-request set-uri %[pathq,regsub(^/mimir,)]\n server real {}\n",
        real.trim().trim_end_matches('"')
    );
    fs::write(rig.folder.join("gateway.cfg"), gateway).unwrap();
    let _gateway = Running::start(rig.program(lab::program("haproxy").unwrap()).args(["-f", "gateway.cfg"]));
    until("the gateway listens", || servers::http(port, "/", None).contains("401"));
    let with = |change, settings: String| {
        rig.edit_inventory(|_| format!("{without}{settings}\n"));
        let ran = rig
            .run(&format!("maint a --change G{change} --gate-timeout 0 --gate-query 'calm < 1' {AT_ONCE}"));
        assert_eq!(rig.bits("web/a"), [u8::from(ran.code == Some(0))]);
        rig.edit_inventory(|_| inventory.clone());
        rig.ok(&format!("restore G{change} --gate-query 1 {AT_ONCE}"));
        ran
    };
    let tenant = "headers = { X-Scope-OrgID = 'edge' }";
    with(0, format!("url = 'http://127.0.0.1:{port}/mimir?key=1'")).exits(4).says("no org id");
    with(1, format!("url = 'http://127.0.0.1:{port}/mimir'\n{tenant}")).exits(4).says("no key");
    with(2, format!("url = 'http://127.0.0.1:{port}/mimir?key=1'\n{tenant}")).exits(0);
    with(3, format!("url = 'http://127.0.0.1:{dead}/?key=1'\nproxy = 'http://127.0.0.1:{port}'\n{tenant}"))
        .exits(0);
    let pasted = "api/v1/query?query=vector(2)&key=1&time=1";
    with(4, format!("url = 'http://127.0.0.1:{port}/{pasted}'\n{tenant}")).exits(0);
    rig.edit_inventory(|_| format!("{without}url = 'http://127.0.0.1:{port}/{pasted}'\n{tenant}\n"));
    rig.run(&format!("maint a --gate-timeout 0 --gate-query 'calm > 1' {AT_ONCE}")).exits(4);
}
