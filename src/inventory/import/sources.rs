//! The shape of each tool's output, and its usual places for zone, role and address.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::{Format, field::at};
use crate::{inventory::range, model::Invalid};

pub struct Record {
    pub name: String,
    pub alive: bool,
    pub data: Value,
}

pub struct Source {
    pub expected: &'static str,
    pub records: fn(&str) -> Result<Vec<Record>, Invalid>,
    pub zone: &'static [&'static str],
    pub role: &'static [&'static str],
    pub host: &'static [&'static str],
    pub port: &'static [&'static str],
    pub user: &'static [&'static str],
}

pub fn of(format: Format) -> Source {
    let plain = Source {
        expected: "one `NAME [ZONE [ROLE]]` a line, where NAME may be a range",
        records: hosts,
        zone: &["zone"],
        role: &["role"],
        host: &[],
        port: &[],
        user: &[],
    };
    match format {
        Format::Hosts => plain,
        Format::Knife => Source {
            expected: "the output of `knife search node QUERY -F json`",
            records: knife,
            zone: &["gce.instance.zone", "ec2.availability_zone", "ec2.placement_availability_zone", "zone"],
            role: &["role", "roles"],
            host: &["fqdn"],
            ..plain
        },
        Format::Ansible => Source {
            expected: "the output of `ansible-inventory --list`",
            records: ansible,
            zone: &["zone", "availability_zone", "placement.availability_zone", "az"],
            role: &["role", "haproxy_role", "labels.role", "tags.role"],
            host: &["ansible_host"],
            port: &["ansible_port"],
            user: &["ansible_user"],
        },
        Format::Gcloud => Source {
            expected: "the output of `gcloud compute instances list --format=json`",
            records: gcloud,
            role: &["labels.role", "labels.type"],
            host: &["networkInterfaces.networkIP"],
            ..plain
        },
        Format::Aws => Source {
            expected: "the output of `aws ec2 describe-instances --output json`",
            records: aws,
            zone: &["Placement.AvailabilityZone"],
            role: &["Tags.Role"],
            host: &["PrivateIpAddress"],
            ..plain
        },
        Format::Consul => Source {
            expected: "Consul's /v1/catalog/service/NAME or /v1/health/service/NAME",
            records: consul,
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

fn parse(input: &str) -> Result<Value, Invalid> {
    serde_json::from_str(input).map_err(|error| Invalid(format!("the input is not JSON ({error})")))
}

fn list<'a>(value: &'a Value, what: &str) -> Result<&'a Vec<Value>, Invalid> {
    value.as_array().ok_or_else(|| Invalid(format!("the input has no list of {what}")))
}

fn named(data: Value, paths: &[&str], alive: bool) -> Result<Record, Invalid> {
    let name = paths.iter().find_map(|path| at(&data, path));
    let name = name.ok_or_else(|| Invalid(format!("an entry has no `{}`", paths[0])))?;
    Ok(Record { name, alive, data })
}

fn hosts(input: &str) -> Result<Vec<Record>, Invalid> {
    let mut records = Vec::new();
    for (index, line) in input.lines().flat_map(|line| line.split('\r')).enumerate() {
        let on_line = |why: String| Invalid(format!("line {}: {why}", index + 1));
        let words: Vec<_> = line.split('#').next().unwrap_or_default().split_whitespace().collect();
        let Some(names) = words.first() else { continue };
        if words.len() > 3 {
            return Err(on_line("more than three words".into()));
        }
        for name in range::expand(names).map_err(|error| on_line(error.0))? {
            name.parse::<crate::model::NodeName>().map_err(|error| on_line(error.0))?;
            records.push(Record {
                name,
                alive: true,
                data: json!({"zone": words.get(1), "role": words.get(2)}),
            });
        }
        if records.len() > range::MOST_NODES {
            return Err(on_line(format!("more than {} nodes", range::MOST_NODES)));
        }
    }
    Ok(records)
}

fn knife(input: &str) -> Result<Vec<Record>, Invalid> {
    let record = |row: &Value| match row {
        // `-i` gives bare names, and `-a` one object a node under its name.
        Value::String(name) => Ok(Record { name: name.trim().into(), alive: true, data: Value::Null }),
        Value::Object(one) if one.len() == 1 && one.values().all(Value::is_object) => {
            let (name, data) = one.iter().next().ok_or(Invalid("an empty row".into()))?;
            Ok(Record { name: name.clone(), alive: true, data: data.clone() })
        }
        whole => {
            // Attributes are lifted to the top in Chef's order of precedence, as `-a` names them.
            let mut data = whole.as_object().cloned().unwrap_or_default();
            for level in ["default", "normal", "override", "automatic"] {
                data.extend(
                    whole[level].as_object().into_iter().flatten().map(|(k, v)| (k.clone(), v.clone())),
                );
            }
            data.insert("name".into(), whole["name"].clone());
            named(data.into(), &["name"], true)
        }
    };
    list(&parse(input)?["rows"], "`rows`")?.iter().map(record).collect()
}

fn ansible(input: &str) -> Result<Vec<Record>, Invalid> {
    let all = parse(input)?;
    let variables =
        all["_meta"]["hostvars"].as_object().ok_or(Invalid("the input has no `_meta.hostvars`".into()))?;
    // A host with no variables is only in its groups.
    let groups = all.as_object().into_iter().flat_map(Map::values);
    let grouped = groups.filter_map(|group| group["hosts"].as_array()).flatten().filter_map(Value::as_str);
    let names: BTreeSet<&str> = grouped.chain(variables.keys().map(String::as_str)).collect();
    let record = |name: &str| Record {
        name: name.trim().into(),
        alive: true,
        data: variables.get(name).cloned().unwrap_or_default(),
    };
    Ok(names.into_iter().map(record).collect())
}

/// A state that we do not know keeps the node: one too many is noticed, one too few is not.
fn is_alive(data: &Value, path: &str) -> bool {
    const DEAD: [&str; 7] =
        ["terminated", "stopped", "stopping", "suspended", "suspending", "shutting-down", "critical"];
    at(data, path).is_none_or(|state| !DEAD.iter().any(|word| word.eq_ignore_ascii_case(&state)))
}

fn gcloud(input: &str) -> Result<Vec<Record>, Invalid> {
    let record = |it: &Value| named(it.clone(), &["name"], is_alive(it, "status"));
    list(&parse(input)?, "instances")?.iter().map(record).collect()
}

fn aws(input: &str) -> Result<Vec<Record>, Invalid> {
    let mut records = Vec::new();
    for reservation in list(&parse(input)?["Reservations"], "`Reservations`")? {
        for instance in list(&reservation["Instances"], "`Instances`")? {
            let tags = instance["Tags"].as_array().into_iter().flatten();
            let tags: Map<_, _> =
                tags.filter_map(|tag| Some((at(tag, "Key")?, tag["Value"].clone()))).collect();
            let mut data = instance.as_object().cloned().unwrap_or_default();
            data.insert("Tags".into(), tags.into());
            let alive = is_alive(instance, "State.Name");
            records.push(named(data.into(), &["Tags.Name", "InstanceId"], alive)?);
        }
    }
    // Instances of an auto scaling group share one Name tag.
    let mut seen = BTreeSet::new();
    let shared: BTreeSet<_> =
        records.iter().filter(|it| it.alive && !seen.insert(&it.name)).map(|it| it.name.clone()).collect();
    for record in records.iter_mut().filter(|record| shared.contains(&record.name)) {
        record.name = format!("{}-{}", record.name, at(&record.data, "InstanceId").unwrap_or_default());
    }
    Ok(records)
}

fn consul(input: &str) -> Result<Vec<Record>, Invalid> {
    // A failing service check may be the very reason for the change; only a dead agent is dead.
    let dead =
        |check: &Value| at(check, "CheckID").as_deref() == Some("serfHealth") && !is_alive(check, "Status");
    let record = |it: &Value| {
        named(it.clone(), &["Node", "Node.Node"], !it["Checks"].as_array().into_iter().flatten().any(dead))
    };
    list(&parse(input)?, "service instances")?.iter().map(record).collect()
}
