//! Makes a failing scenario small, by leaving out whatever it fails without.

use serde_json::Value;

use super::scenario::Scenario;

/// Any run of items of any list, and any field with a default, may go. `fails` is asked about
/// every sound scenario that is tried.
pub fn shrink(scenario: &Scenario, mut fails: impl FnMut(&Scenario) -> bool) -> Scenario {
    let mut best = scenario.clone();
    loop {
        let before = best.clone();
        let mut value = serde_json::to_value(&best).expect("a scenario is plain data");
        thin(&mut value, String::new(), &mut |value| {
            let tried = serde_json::from_value::<Scenario>(value.clone()).ok();
            tried.filter(|it| it.is_sound() && fails(it)).map(|smaller| best = smaller).is_some()
        });
        if best == before {
            return best;
        }
    }
}

/// Thins out the part of `whole` at `pointer`, and then what is left inside it.
fn thin(whole: &mut Value, pointer: String, accept: &mut impl FnMut(&Value) -> bool) {
    let mut attempt = |whole: &mut Value, edit: &dyn Fn(&mut Value)| {
        let mut tried = whole.clone();
        tried.pointer_mut(&pointer).map(edit);
        accept(&tried).then(|| *whole = tried).is_some()
    };
    let length = |whole: &Value| whole.pointer(&pointer).and_then(Value::as_array).map_or(0, Vec::len);
    let fields = |whole: &Value| -> Vec<String> {
        whole.pointer(&pointer).and_then(Value::as_object).iter().flat_map(|it| it.keys()).cloned().collect()
    };
    let mut size = length(whole);
    while size > 0 {
        let mut end = length(whole);
        while end > 0 {
            let start = end.saturating_sub(size);
            attempt(whole, &|list| {
                list.as_array_mut().into_iter().for_each(|list| drop(list.drain(start..end)))
            });
            end = start;
        }
        size /= 2;
    }
    for name in fields(whole) {
        attempt(whole, &|object| drop(object.as_object_mut().map(|object| object.remove(&name))));
    }
    for part in (0..length(whole)).map(|at| at.to_string()).chain(fields(whole)).rev() {
        thin(whole, format!("{pointer}/{part}"), accept);
    }
}
