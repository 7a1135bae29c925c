//! A saved plan: one JSON object, with the checksum of its content, and after it the signatures of that object.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Assignment, Source};
use crate::{
    model::Footprint,
    model::{ChangeId, FleetName, text},
};

pub const LARGEST_PLAN: u64 = 64 << 20;
const FORMAT: u32 = 1;
const SIGNATURE_BEGINS: &str = "-----BEGIN SSH SIGNATURE-----";
const SIGNATURE_ENDS: &str = "-----END SSH SIGNATURE-----";

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedPlan {
    pub fleet: FleetName,
    pub change: ChangeId,
    pub author: String,
    pub made: Timestamp,
    pub reason: String,
    pub params: BTreeMap<String, String>,
    /// As `plan` printed it.
    pub shown: Vec<String>,
    pub folder: String,
    pub runbook: Source,
    /// One for each step.
    pub touches: Vec<Footprint>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sealed<'a> {
    format: u32,
    sha256: &'a str,
    #[serde(borrow)]
    plan: &'a RawValue,
}

#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error("has been altered since it was saved ({0}); make a new plan")]
    Altered(String),
    #[error("has been altered, or was saved by a newer hafleet (format {0}; this one reads {FORMAT})")]
    Newer(u32),
}

impl SavedPlan {
    /// The text of its file, before anybody has signed it.
    pub fn sealed(&self) -> Result<String, serde_json::Error> {
        let plan = serde_json::to_string_pretty(self)?;
        Ok(format!("{{\"format\": {FORMAT}, \"sha256\": \"{}\", \"plan\": {plan}}}\n", text::sha256(&plan)))
    }

    pub fn assignments(&self) -> Vec<Assignment> {
        self.params
            .iter()
            .map(|(name, value)| Assignment { name: name.clone(), value: value.clone() })
            .collect()
    }
}

pub struct PlanFile {
    pub plan: SavedPlan,
    pub sha256: String,
    /// What the signatures are of.
    pub signed: String,
    pub signatures: Vec<String>,
}

impl PlanFile {
    /// No TOML file begins with a brace.
    pub fn is_one(text: &str) -> bool {
        text::without_bom(text).trim_start().starts_with('{')
    }

    pub fn read(text: &str) -> Result<Self, Unusable> {
        let altered = |cause: &dyn ToString| Unusable::Altered(cause.to_string());
        // No line of the JSON ends in a space, so whatever an editor or a mail has added there can go.
        let text = String::from_iter(
            text::without_bom(text).trim().lines().map(|it| it.trim_end().to_owned() + "\n"),
        );
        let (json, mut rest) =
            text.split_at(text.find(&format!("\n{SIGNATURE_BEGINS}")).unwrap_or(text.len()));
        let Sealed { format, sha256, plan } = serde_json::from_str(json).map_err(|error| altered(&error))?;
        if format != FORMAT {
            return Err(Unusable::Newer(format));
        }
        if text::sha256(plan.get()) != sha256 {
            return Err(altered(&"its checksum does not match"));
        }
        let mut signatures = Vec::new();
        while !rest.trim().is_empty() {
            let block =
                rest.trim_start().strip_prefix(SIGNATURE_BEGINS).and_then(|it| it.split_once(SIGNATURE_ENDS));
            let (body, after) = block.ok_or_else(|| altered(&"something that is no signature follows it"))?;
            signatures.push(format!("{SIGNATURE_BEGINS}{body}{SIGNATURE_ENDS}\n"));
            rest = after;
        }
        let plan = serde_json::from_str(plan.get()).map_err(|error| altered(&error))?;
        Ok(Self { plan, sha256: sha256.into(), signed: format!("{}\n", json.trim_end()), signatures })
    }
}
