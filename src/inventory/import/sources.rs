//! The shape of each tool's output, and its usual places for zone, role and address.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::{Collector, Format, Record, ansible, field::at, hosts, json::Json, pods};
use crate::model::Invalid;

pub struct Source {
    pub expected: &'static str,
    pub read: fn(&str, &mut Collector) -> Result<(), Invalid>,
    pub zone: &'static [&'static str],
    pub role: &'static [&'static str],
    pub host: &'static [&'static str],
    pub port: &'static [&'static str],
    pub user: &'static [&'static str],
    pub lists_pods: bool,
}

pub fn of(format: Format) -> Source {
    let plain = Source {
        expected: "one `NAME [ZONE [ROLE]]` a line, where NAME may be a range, or a table under a header",
        read: hosts::read,
        zone: &["zone"],
        role: &["role"],
        host: &[],
        port: &[],
        user: &[],
        lists_pods: false,
    };
    match format {
        Format::Hosts => Source { host: &["host"], port: &["port"], user: &["user"], ..plain },
        Format::Knife => Source {
            expected: "the output of `knife search node QUERY -F json`",
            read: knife,
            zone: &["gce.instance.zone", "ec2.availability_zone", "ec2.placement_availability_zone", "zone"],
            role: &["role", "roles"],
            host: &["fqdn"],
            ..plain
        },
        Format::Ansible => Source {
            expected: "the output of `ansible-inventory --list`",
            read: ansible::read,
            zone: &["zone", "availability_zone", "placement.availability_zone", "az"],
            role: &["role", "haproxy_role", "labels.role", "tags.role"],
            // In Ansible the longer name wins.
            host: &["ansible_ssh_host", "ansible_host"],
            port: &["ansible_ssh_port", "ansible_port"],
            user: &["ansible_ssh_user", "ansible_user"],
            ..plain
        },
        Format::Gcloud => Source {
            expected: "the output of `gcloud compute instances list --format=json`",
            read: gcloud,
            role: &["labels.role", "labels.type"],
            host: &["networkInterfaces.networkIP"],
            ..plain
        },
        Format::Aws => Source {
            expected: "the output of `aws ec2 describe-instances --output json`",
            read: aws,
            zone: &["Placement.AvailabilityZone"],
            role: &["Tags.Role"],
            host: &["PrivateIpAddress"],
            ..plain
        },
        Format::Pods => Source {
            expected: "the output of `kubectl get pods -o json`",
            read: pods::read,
            zone: &[
                "metadata.labels.topology.kubernetes.io/zone",
                "metadata.labels.zone",
                "metadata.annotations.topology.kubernetes.io/zone",
                "spec.nodeSelector.topology.kubernetes.io/zone",
            ],
            role: &["metadata.labels.role", "metadata.labels.app.kubernetes.io/name", "metadata.labels.app"],
            lists_pods: true,
            ..plain
        },
        Format::Consul => Source {
            expected: "Consul's /v1/catalog/service/NAME or /v1/health/service/NAME",
            read: consul,
            zone: &[
                "NodeMeta.zone",
                "NodeMeta.availability_zone",
                "ServiceMeta.zone",
                "Meta.zone",
                "Node.Meta.zone",
                "Node.Meta.availability_zone",
                "Service.Meta.zone",
                "Node.Locality.Zone",
            ],
            role: &["NodeMeta.role", "ServiceMeta.role", "Meta.role", "Node.Meta.role", "Service.Meta.role"],
            host: &["Address", "Node.Address"],
            ..plain
        },
    }
}

fn named(data: Value, paths: &[&str], alive: bool) -> Result<Record, Invalid> {
    let name = paths.iter().find_map(|path| at(&data, path));
    let name = name.ok_or_else(|| Invalid(format!("an entry has no `{}`", paths[0])))?;
    Ok(Record { name, alive, data })
}

fn knife(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    let answer = Json::parse(input)?;
    let rows = Vec::from_iter(Json::list(answer.get("rows")?, "`rows`")?);
    let results = answer.get("results")?.map(Json::tree).transpose()?.and_then(|it| it.as_u64());
    if let Some(results) = results.filter(|it| *it > rows.len() as u64) {
        out.warn_of_a_gap(format!("the answer counts {results} results, and has only {}", rows.len()));
    }
    for row in rows {
        out.add(match row.tree()? {
            // `-i` gives bare names, and `-a` one object a node under its name.
            Value::String(name) => Record { name: name.trim().into(), alive: true, data: Value::Null },
            Value::Object(one) if one.len() == 1 && one.values().all(Value::is_object) => {
                let (name, data) = one.into_iter().next().ok_or(Invalid("an empty row".into()))?;
                Record { name: name.trim().into(), alive: true, data }
            }
            whole => {
                // Attributes are lifted to the top in Chef's order of precedence, as `-a` names them.
                let mut data = Value::from(whole.as_object().cloned().unwrap_or_default());
                let levels = ["default", "normal", "override", "automatic"].map(|level| &whole[level]);
                levels
                    .into_iter()
                    .filter(|level| level.is_object())
                    .for_each(|level| merge(&mut data, level));
                data["name"] = whole["name"].clone();
                named(data, &["name"], true)?
            }
        })?;
    }
    Ok(())
}

/// As between Chef's levels: objects are merged, and anything else is replaced, lists too.
fn merge(lower: &mut Value, higher: &Value) {
    match (lower, higher) {
        (Value::Object(lower), Value::Object(higher)) => {
            higher.iter().for_each(|(key, value)| merge(lower.entry(key).or_insert(Value::Null), value));
        }
        (lower, _) => *lower = higher.clone(),
    }
}

/// A state that we do not know keeps the node: one too many is noticed, one too few is not.
fn is_alive(data: &Value, path: &str) -> bool {
    const DEAD: [&str; 7] =
        ["terminated", "stopped", "stopping", "suspended", "suspending", "shutting-down", "critical"];
    at(data, path).is_none_or(|state| !DEAD.iter().any(|word| word.eq_ignore_ascii_case(&state)))
}

fn gcloud(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    for instance in Json::list(Some(Json::parse(input)?), "instances")? {
        let instance = instance.tree()?;
        let alive = is_alive(&instance, "status");
        out.add(named(instance, &["name"], alive)?)?;
    }
    Ok(())
}

fn aws(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    let answer = Json::parse(input)?;
    out.unless_last_page(answer, "NextToken")?;
    let reservations = answer.get("Reservations")?;
    let each = |take: &mut dyn FnMut(Record) -> Result<(), Invalid>| {
        for reservation in Json::list(reservations, "`Reservations`")? {
            for instance in Json::list(reservation.get("Instances")?, "`Instances`")? {
                let instance = instance.tree()?;
                let tags = instance["Tags"].as_array().into_iter().flatten();
                let tags: Map<_, _> =
                    tags.filter_map(|tag| Some((at(tag, "Key")?, tag["Value"].clone()))).collect();
                let mut data = instance.as_object().cloned().unwrap_or_default();
                data.insert("Tags".into(), tags.into());
                take(named(data.into(), &["Tags.Name", "InstanceId"], is_alive(&instance, "State.Name"))?)?;
            }
        }
        Ok(())
    };
    // Instances of an auto scaling group share one Name tag.
    let mut ids = BTreeMap::<_, BTreeSet<_>>::new();
    each(&mut |record| {
        ids.entry(record.name).or_default().extend(record.alive.then(|| at(&record.data, "InstanceId")));
        Ok(())
    })?;
    each(&mut |mut record| {
        if ids[&record.name].len() > 1 {
            record.name = format!("{}-{}", record.name, at(&record.data, "InstanceId").unwrap_or_default());
        }
        out.add(record)
    })
}

fn consul(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    // A failing service check may be the very reason for the change; only a dead agent is dead.
    let dead =
        |check: &Value| at(check, "CheckID").as_deref() == Some("serfHealth") && !is_alive(check, "Status");
    for instance in Json::list(Some(Json::parse(input)?), "service instances")? {
        let instance = instance.tree()?;
        let alive = !instance["Checks"].as_array().into_iter().flatten().any(dead);
        out.add(named(instance, &["Node", "Node.Node"], alive)?)?;
    }
    Ok(())
}
