//! The output of `ansible-inventory --list`.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{Collector, Record, field::at, json::Json};
use crate::model::Invalid;

/// The variables of Ansible's ssh plugin that decide whether a login works, and that an inventory
/// has no key for. Its others are about file transfer, multiplexing, retries and output.
const FOR_THE_SSH_CONFIG: [&str; 14] = [
    "ansible_ssh_args",
    "ansible_ssh_common_args",
    "ansible_ssh_extra_args",
    "ansible_ssh_executable",
    "ansible_private_key_file",
    "ansible_ssh_private_key_file",
    "ansible_private_key",
    "ansible_ssh_private_key",
    "ansible_ssh_pkcs11_provider",
    "ansible_password",
    "ansible_ssh_pass",
    "ansible_ssh_password",
    "ansible_host_key_checking",
    "ansible_ssh_host_key_checking",
];

pub fn read(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    let all = Json::parse(input)?;
    let variables = all.get("_meta")?.map(|meta| meta.get("hostvars")).transpose()?.flatten();
    let variables =
        variables.filter(|it| it.is_object()).ok_or(Invalid("the input has no `_meta.hostvars`".into()))?;
    let mut hosts: BTreeMap<_, _> =
        variables.members()?.into_iter().map(|(name, data)| (name, Some(data))).collect();
    for (_, group) in all.members()? {
        if let Some(variables) = group.get("vars")?
            && !variables.members()?.is_empty()
        {
            out.warn("group variables are not read; list the inventory without --export".into());
        }
        let Some(listed) = group.get("hosts")? else { continue };
        // A host with no variables is only in its groups.
        for host in Json::list(Some(listed), "a group's `hosts`")? {
            let name =
                at(&unwrapped(host.tree()?), "").ok_or(Invalid("a group has a host with no name".into()))?;
            hosts.entry(name).or_default();
        }
    }
    for (name, data) in hosts {
        let (name, data) =
            (name.trim().to_owned(), unwrapped(data.map(Json::tree).transpose()?.unwrap_or_default()));
        // Only the names are shown: the values may be secrets.
        for variable in FOR_THE_SSH_CONFIG.iter().filter(|variable| !data[variable].is_null()) {
            out.warn_of(
                &name,
                format!("{variable} is not imported; make sure that `ssh NODE` works without it"),
            );
        }
        let over_ssh =
            |plugin: &String| plugin == "smart" || plugin.ends_with("ssh") || plugin.ends_with("paramiko");
        if let Some(plugin) = at(&data, "ansible_connection").filter(|plugin| !over_ssh(plugin)) {
            out.warn_of(&name, format!("ansible_connection is {plugin}, but hafleet will use ssh"));
        }
        out.add(Record { name, alive: true, data })?;
    }
    Ok(())
}

/// Ansible wraps the text that it does not trust, and the text that is encrypted.
fn unwrapped(value: Value) -> Value {
    match value {
        Value::Object(mut members) => match members.remove("__ansible_unsafe") {
            Some(text) => text,
            // No name has spaces, so this is refused wherever it is needed.
            None if members.contains_key("__ansible_vault") => "encrypted with ansible-vault".into(),
            None => members.into_iter().map(|(key, inner)| (key, unwrapped(inner))).collect(),
        },
        Value::Array(items) => items.into_iter().map(unwrapped).collect(),
        other => other,
    }
}
