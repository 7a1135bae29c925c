//! The gate that asks Prometheus.

mod promql;

use std::time::Duration;

pub use promql::claims;
use reqwest::{Method, Url};
use serde_json::Value;
use tokio::time::Instant;

use super::{GateFailure, Kind};
use crate::{
    engine::Context,
    http::{self, Endpoint},
    model::text,
};

/// Why the query does not pass, if it does not.
pub async fn check(
    cx: &Context,
    query: &str,
    limit: Duration,
    moved: Option<Instant>,
) -> Result<(), GateFailure> {
    // Prometheus answers with a series' last sample for five minutes. Ages go by its own clock.
    for (selector, moved) in promql::selectors(query).into_iter().zip(moved.into_iter().cycle()) {
        let (most, reply) =
            (moved.elapsed(), ask(cx, &format!("time() - min(timestamp({selector}))"), limit).await?);
        if samples(&reply).unwrap_or_default().iter().any(|age| *age > most.as_secs_f64()) {
            return Err(GateFailure {
                why: format!("has samples of `{selector}` from before the move"),
                kind: Kind::Early,
            });
        }
    }
    // Asked as typed first, so that Prometheus's complaints point into the operator's own text.
    let typed = samples(&ask(cx, query, limit).await?)?;
    if typed.iter().any(|value| value.is_infinite()) {
        return Err(String::from("returned an infinite value").into());
    }
    let Some(claims) = claims(query) else { return all_true(&typed) };
    // It passes `!=`.
    if typed.iter().any(|value| value.is_nan()) {
        return Err(String::from("returned NaN").into());
    }
    for claim in claims {
        let verdict = async { all_true(&samples(&ask(cx, &claim, limit).await?)?) };
        verdict
            .await
            .map_err(|failure: GateFailure| failure.worded(|why| format!("{why}, asked as `{claim}`")))?;
    }
    Ok(())
}

/// Whether Prometheus can evaluate the query at all.
pub async fn is_answered(cx: &Context, query: &str, limit: Duration) -> Result<(), String> {
    samples(&ask(cx, query, limit).await?).map(drop)
}

async fn ask(cx: &Context, query: &str, limit: Duration) -> Result<Value, String> {
    let inventory = cx.inventory();
    let settings = inventory.prometheus.as_ref().ok_or("has no [prometheus] url to go to")?;
    let endpoint = Endpoint::new(settings.url.clone(), settings.access(), cx.prometheus_token.clone())
        .following_redirects();
    let send = async {
        let place = |url: &mut Url| {
            http::append(url, &["api", "v1", "query"]);
            // A URL that was pasted from curl would have its own question answered.
            let is_a_question = |key: &str| ["query", "time", "limit"].contains(&key);
            let kept = Vec::from_iter(url.query_pairs().into_owned().filter(|(key, _)| !is_a_question(key)));
            url.query_pairs_mut().clear().extend_pairs(kept);
        };
        let response =
            endpoint.send(Method::GET, place, |it| it.query(&[("query", query)]).timeout(limit)).await?;
        Ok((response.status(), response.text().await.map_err(http::cause)?))
    };
    let (status, body) = send.await.map_err(|why: String| format!("failed: {why}"))?;
    let is_prometheus =
        |reply: &Value| reply["error"].is_string() || (status.is_success() && reply["status"] == "success");
    serde_json::from_str(&body).ok().filter(is_prometheus).ok_or_else(|| {
        let what = if status.is_success() { " and no result" } else { "" };
        format!("was answered with {status}{what}: {}", endpoint.gist(&body)).trim_end_matches(": ").into()
    })
}

/// The values in a complete answer. A sample that is no number, such as a histogram, is NaN.
fn samples(reply: &Value) -> Result<Vec<f64>, String> {
    if reply["status"] != "success" {
        return Err(format!("failed: {}", reply["error"].as_str().unwrap_or("no reason given")));
    }
    // Before `infos` had a list of its own, remarks on style came as warnings too.
    let mut warnings = reply["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if let Some(warning) = warnings.find(|warning| !warning.starts_with("PromQL info:")) {
        return Err(format!("may have partial data: {warning}"));
    }
    if reply["isPartial"] == true {
        return Err("has partial data".into());
    }
    let result = &reply["data"]["result"];
    let series = result.as_array().into_iter().flatten();
    let samples: Vec<&Value> = match reply["data"]["resultType"].as_str() {
        Some("scalar") => vec![result],
        Some("vector") => series.map(|it| &it["value"]).collect(),
        Some("matrix") => series
            .flat_map(|it| [&it["values"], &it["histograms"]])
            .filter_map(Value::as_array)
            .flatten()
            .collect(),
        _ => return Err("did not return numbers".into()),
    };
    Ok(samples
        .iter()
        .map(|sample| sample[1].as_str().and_then(|it| it.parse().ok()).unwrap_or(f64::NAN))
        .collect())
}

fn all_true(samples: &[f64]) -> Result<(), GateFailure> {
    match samples.iter().filter(|value| **value == 0.0 || !value.is_finite()).count() {
        _ if samples.is_empty() => Err(String::from("returned no data").into()),
        0 => Ok(()),
        bad => Err(GateFailure {
            why: format!("returned zero or NaN in {bad} of {}", text::count(samples.len(), "sample")),
            kind: Kind::definite_if(samples.contains(&0.0)),
        }),
    }
}
