//! A step as the command that would run it again.

use crate::{
    model::{ChangeId, Options, Step, StepKind, text},
    transport::quote,
};

pub fn of_step(step: &Step, change: &ChangeId) -> String {
    let mut words = step.verb();
    words.extend(step.rows.words());
    let mut flag = |name: &str, values: Vec<String>| {
        words.extend(values.into_iter().flat_map(|value| [name.into(), value]))
    };
    for (name, globs) in
        [("-z", &step.select.zones), ("--role", &step.select.roles), ("--node", &step.select.names)]
    {
        flag(name, globs.iter().map(ToString::to_string).collect());
    }
    flag("--change", vec![change.to_string()]);
    flag(
        if step.kind == StepKind::Maint { "--drain" } else { "--wait" },
        Vec::from_iter(step.options.wait.map(|wait| wait.to_string())),
    );
    let usual = if step.options.at_once { Options::of_an_evacuation([].into()) } else { Options::default() };
    valued(&step.options)
        .into_iter()
        .zip(valued(&usual))
        .filter(|(given, usual)| given != usual)
        .for_each(|((name, values), _)| flag(name, values));
    let Options { parallel_zones, cut_sessions, pause_config, .. } = step.options;
    let switches = [
        (parallel_zones && !usual.parallel_zones, "--parallel-zones"),
        (cut_sessions, "--cut-sessions"),
        (pause_config, "--pause-config"),
    ];
    words.extend(switches.into_iter().filter(|(on, _)| *on).map(|(_, name)| name.into()));
    format!("hafleet {}", text::join(words.iter().map(|word| quote(word)), " "))
}

fn valued(options: &Options) -> Vec<(&'static str, Vec<String>)> {
    let one = |value: &dyn ToString| vec![value.to_string()];
    vec![
        ("--wave", one(&options.wave)),
        ("--interval", one(&options.interval)),
        ("--rate", one(&options.rate)),
        ("--max-failures", one(&options.max_failures)),
        ("--check-timeout", one(&options.check_timeout)),
        ("--gate", options.gates.clone()),
        ("--gate-query", options.gate_queries.clone()),
        ("--gate-timeout", one(&options.gate_timeout)),
        ("--soak", Vec::from_iter(options.soak.map(|soak| soak.to_string()))),
        ("--on-gate-failure", Vec::from_iter(options.back_after.map(|_| "back".into()))),
        (
            "--ramp",
            Vec::from_iter(
                options
                    .ramp
                    .iter()
                    .map(|ramp| text::join(ramp.shares.iter().map(|share| format!("{share}%")), ",")),
            ),
        ),
        (
            "--ramp-interval",
            Vec::from_iter(
                options.ramp.iter().map(|ramp| ramp.interval).chain(options.after).map(|it| it.to_string()),
            ),
        ),
        ("--allow", options.allow.iter().map(ToString::to_string).collect()),
    ]
}
