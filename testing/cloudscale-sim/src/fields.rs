//! Checks on the fields of a request. A field that is null counts as left out.

use ipnet::IpNet;
use serde_json::{Value, json};

/// Why a request is refused.
#[derive(Debug)]
pub(crate) enum Refusal {
    NotFound,
    Method,
    /// The state of things does not allow it.
    State(&'static str),
    Field(String, &'static str),
}

pub(crate) type Checked<T> = Result<T, Refusal>;

pub(crate) fn invalid<T>(field: &str, why: &'static str) -> Checked<T> {
    Err(Refusal::Field(field.to_owned(), why))
}

pub(crate) fn only(body: &Value, allowed: &[&str]) -> Checked<()> {
    let fields = body.as_object().ok_or(Refusal::State("Expected a JSON object."))?;
    match fields.keys().find(|key| !allowed.contains(&key.as_str())) {
        Some(key) => invalid(key, "This field cannot be set."),
        None => Ok(()),
    }
}

pub(crate) fn text<'a>(body: &'a Value, field: &str) -> Checked<&'a str> {
    body[field]
        .as_str()
        .filter(|text| !text.is_empty())
        .map_or_else(|| invalid(field, "Text is required."), Ok)
}

pub(crate) fn choice<'a>(body: &'a Value, field: &str, choices: &[&str]) -> Checked<&'a str> {
    let value = text(body, field)?;
    if choices.contains(&value) { Ok(value) } else { invalid(field, "Not a valid choice.") }
}

pub(crate) fn port(body: &Value, field: &str) -> Checked<u64> {
    body[field]
        .as_u64()
        .filter(|port| (1..=65535).contains(port))
        .map_or_else(|| invalid(field, "Not a port."), Ok)
}

/// Checks the value of a field that both a POST and a PATCH can set, and that refers to no other object.
pub(crate) fn plain(field: &str, value: &Value) -> Checked<()> {
    let all = |test: fn(&str) -> bool| {
        value.as_array().is_some_and(|a| a.iter().all(|v| v.as_str().is_some_and(test)))
    };
    let valid = match field {
        "name" => value.as_str().is_some_and(|name| !name.is_empty()),
        "tags" => value.as_object().is_some_and(|tags| tags.values().all(Value::is_string)),
        "enabled" => value.is_boolean(),
        "allowed_cidrs" => all(|cidr| cidr.parse::<IpNet>().is_ok()),
        _ => value.as_u64().is_some_and(|number| number > 0),
    };
    if valid { Ok(()) } else { invalid(field, "Not a valid value.") }
}

/// The field's checked value, or the default.
pub(crate) fn or(body: &Value, field: &str, default: Value) -> Checked<Value> {
    match &body[field] {
        Value::Null => Ok(default),
        value => plain(field, value).map(|()| value.clone()),
    }
}

pub(crate) fn default_http() -> Value {
    json!({ "expected_codes": ["200"], "method": "GET", "url_path": "/", "version": "1.1", "host": null })
}

/// `base` with the options that `given` sets. Only `host` can be set to null.
pub(crate) fn http(mut base: Value, given: &Value) -> Checked<Value> {
    if !given.is_null() {
        only(given, &["expected_codes", "method", "url_path", "version", "host"])?;
    }
    for (key, value) in given.as_object().into_iter().flatten() {
        if !value.is_null() || key == "host" {
            base[key] = value.clone();
        }
    }
    choice(
        &base,
        "method",
        &["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"],
    )?;
    if choice(&base, "version", &["1.0", "1.1"])? == "1.0" && !base["host"].is_null() {
        return invalid("host", "A host needs version 1.1.");
    }
    if !text(&base, "url_path")?.starts_with('/') {
        return invalid("url_path", "A path starts with a slash.");
    }
    let code = |text: &str| text.parse::<u16>().is_ok_and(|code| (100..600).contains(&code));
    let valid = match base["expected_codes"].as_array().map(Vec::as_slice) {
        Some([one]) => one.as_str().is_some_and(|text| text.splitn(2, '-').all(code)),
        Some(many) => !many.is_empty() && many.iter().all(|value| value.as_str().is_some_and(code)),
        None => false,
    };
    if valid { Ok(base) } else { invalid("expected_codes", "Give a list of codes or one range.") }
}
