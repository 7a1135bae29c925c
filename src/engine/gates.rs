//! The operator's gates: commands and Prometheus queries that must pass before each wave.

use std::time::Duration;

use super::{Context, query_gate};
use crate::model::Options;

const LONGEST_TRY: Duration = Duration::from_secs(60);

/// Why the wave must wait, if it must.
pub async fn check(cx: &Context, options: &Options, environment: &[(&str, String)]) -> Result<(), String> {
    let limit = options.gate_timeout.0.clamp(Duration::from_secs(1), LONGEST_TRY);
    for command in &options.gates {
        let output = cx
            .fleet
            .network
            .run_here(command, environment, options.gate_timeout.0.max(limit))
            .await
            .map_err(|error| format!("`{command}`: {error}"))?;
        if output.status() != Some(0) {
            let status = output.status().map_or("a signal".into(), |status| format!("exit status {status}"));
            return Err(format!(
                "`{command}` ended with {status} {}",
                output.tail().lines().last().unwrap_or_default()
            )
            .trim_end()
            .into());
        }
    }
    for query in &options.gate_queries {
        query_gate::check(cx, query, limit).await.map_err(|why| format!("the query `{query}` {why}"))?;
    }
    Ok(())
}
