//! The operator's gates: commands and Prometheus queries that must pass before each wave.

use std::time::Duration;

use serde_json::Value;

use super::Context;
use crate::model::{Options, text};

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
        ask(cx, query, limit)
            .await
            .and_then(|reply| judge(&reply))
            .map_err(|why| format!("the query `{query}` {why}"))?;
    }
    Ok(())
}

async fn ask(cx: &Context, query: &str, limit: Duration) -> Result<Value, String> {
    let inventory = cx.inventory();
    let url = &inventory.prometheus.as_ref().ok_or("has no [prometheus] url to go to")?.url;
    let send = async {
        let mut client = reqwest::Client::builder().timeout(limit);
        if url.starts_with("http://") {
            client = client.tls_certs_only([]);
        }
        let mut request = client
            .build()?
            .get(format!("{}/api/v1/query", url.trim_end_matches('/')))
            .query(&[("query", query)]);
        if let Some(token) = &cx.prometheus_token {
            request = request.bearer_auth(token);
        }
        let response = request.send().await?;
        Ok((response.status(), response.bytes().await?))
    };
    let (status, body) = send
        .await
        .map_err(|error: reqwest::Error| format!("failed: {}", text::causes(&error.without_url())))?;
    serde_json::from_slice(&body).map_err(|_| format!("was answered with {status} and no JSON"))
}

/// Passes if there is at least one sample, and none is zero or NaN.
fn judge(reply: &Value) -> Result<(), String> {
    if reply["status"] != "success" {
        return Err(format!("failed: {}", reply["error"].as_str().unwrap_or("no reason given")));
    }
    let result = &reply["data"]["result"];
    let series = result.as_array().into_iter().flatten();
    let samples: Vec<&Value> = match reply["data"]["resultType"].as_str() {
        Some("scalar") => vec![result],
        Some("vector") => series.map(|it| &it["value"]).collect(),
        Some("matrix") => series.filter_map(|it| it["values"].as_array()).flatten().collect(),
        _ => return Err("did not return numbers".into()),
    };
    let good = |sample: &&&Value| {
        sample[1]
            .as_str()
            .and_then(|value| value.parse::<f64>().ok())
            .is_some_and(|value| value != 0.0 && !value.is_nan())
    };
    match (samples.len(), samples.iter().filter(good).count()) {
        (0, _) => Err("returned no data".into()),
        (all, good) if good < all => {
            Err(format!("returned zero or NaN in {} of {}", all - good, text::count(all, "sample")))
        }
        _ => Ok(()),
    }
}
