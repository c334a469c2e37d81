//! The annotations of a Service, parsed.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use uuid::Uuid;

use crate::cloud::{HttpCheck, MonitorSpec, Timeouts};
use crate::selector::Selector;

pub(crate) const PREFIX: &str = "k8s.cloudscale.ch/loadbalancer-";

#[derive(Clone, Debug, thiserror::Error)]
#[error("annotation {PREFIX}{suffix} is not valid: {why}")]
pub(crate) struct BadAnnotation {
    suffix: &'static str,
    why: String,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct VipRequest {
    pub subnet: Uuid,
    /// `None` lets the cloud pick one.
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        deserialize_with = "address_or_empty"
    )]
    pub address: Option<IpAddr>,
}

fn address_or_empty<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> Result<Option<IpAddr>, D::Error> {
    let text = Option::<String>::deserialize(input)?.filter(|text| !text.is_empty());
    text.map(|text| text.parse().map_err(serde::de::Error::custom)).transpose()
}

/// All that the annotations ask for, with the defaults filled in.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub flavor: String,
    /// `None` takes the zone of the nodes, or of the balancer once there is one.
    pub zone: Option<String>,
    pub vips: Vec<VipRequest>,
    pub floating_ips: Vec<IpNet>,
    pub pool_algorithm: String,
    pub pool_protocol: String,
    pub listener_protocol: String,
    /// `None` if the annotation is absent, which leaves the matter to the Service's source ranges.
    pub allowed_cidrs: Option<Vec<String>>,
    pub allowed_subnets: Vec<String>,
    pub node_selector: Selector,
    pub timeouts: Timeouts,
    pub monitor: MonitorSpec,
    /// The keys of `health-monitor-http` that mean nothing.
    pub unknown_http_options: Vec<String>,
    pub hostname: Option<String>,
    /// It concerns the status alone, so a bad value does not hold up the work in the cloud.
    pub ip_mode: Result<&'static str, BadAnnotation>,
}

#[derive(Clone, Copy)]
pub(crate) struct Annotations<'a>(pub &'a BTreeMap<String, String>);

impl<'a> Annotations<'a> {
    pub(crate) fn get(self, suffix: &str) -> Option<&'a str> {
        self.0.get(&format!("{PREFIX}{suffix}")).map(String::as_str)
    }

    fn text(self, suffix: &str, default: &str) -> String {
        self.get(suffix).unwrap_or(default).to_owned()
    }

    fn non_empty(self, suffix: &str) -> Option<String> {
        self.get(suffix).filter(|text| !text.is_empty()).map(str::to_owned)
    }

    fn parsed<T>(
        self,
        suffix: &'static str,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, BadAnnotation> {
        self.get(suffix).map(parse).transpose().map_err(|why| BadAnnotation { suffix, why })
    }

    fn number(self, suffix: &'static str, default: u32) -> Result<u32, BadAnnotation> {
        let number = self.parsed(suffix, |text| {
            text.parse().map_err(|_| format!("{text:?} is not a whole number"))
        })?;
        Ok(number.filter(|&number| number != 0).unwrap_or(default))
    }

    fn list<T>(
        self,
        suffix: &'static str,
        what: &str,
        item: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<Vec<T>>, BadAnnotation> {
        self.parsed(suffix, |text| {
            let items: Vec<String> = match text.trim() {
                "" => Vec::new(),
                text => serde_json::from_str(text)
                    .map_err(|e| format!("expected a JSON array of strings: {e}"))?,
            };
            items
                .iter()
                .map(|text| item(text).ok_or_else(|| format!("{text:?} is not {what}")))
                .collect()
        })
    }

    pub(crate) fn uuid(self) -> Result<Option<Uuid>, BadAnnotation> {
        let uuid = self.parsed("uuid", |text| match text {
            "" => Ok(None),
            text => text.parse().map(Some).map_err(|_| format!("{text:?} is not a UUID")),
        });
        uuid.map(Option::flatten)
    }

    pub(crate) fn floating_ips(self) -> Result<Vec<IpNet>, BadAnnotation> {
        Ok(self
            .list("floating-ips", "a CIDR such as 192.0.2.1/32", |text| text.parse().ok())?
            .unwrap_or_default())
    }

    pub(crate) fn settings(self) -> Result<Settings, BadAnnotation> {
        self.uuid()?;
        self.parsed(
            "name",
            |name| if name.is_empty() { Err("it is empty".into()) } else { Ok(()) },
        )?;
        let (http, unknown_http_options) =
            self.parsed("health-monitor-http", http_options)?.unwrap_or_default();
        let vips = self.parsed("vip-addresses", |text| {
            serde_json::from_str(text)
                .map_err(|e| format!(r#"expected [{{"subnet": UUID, "address": IP}}, ...]: {e}"#))
        })?;
        let ip_mode = self.parsed("ip-mode", |text| {
            let mode = ["Proxy", "VIP"].into_iter().find(|mode| *mode == text);
            mode.ok_or_else(|| format!("{text:?} is neither Proxy nor VIP"))
        });
        let cidr = |text: &str| text.parse::<IpNet>().is_ok().then(|| text.to_owned());
        let subnet = |text: &str| Some(text.parse::<Uuid>().ok()?.to_string());
        Ok(Settings {
            flavor: self.text("flavor", "lb-standard"),
            zone: self.non_empty("zone"),
            vips: vips.unwrap_or_default(),
            floating_ips: self.floating_ips()?,
            pool_algorithm: self.text("pool-algorithm", "round_robin"),
            pool_protocol: self.text("pool-protocol", "tcp"),
            listener_protocol: self.text("listener-protocol", "tcp"),
            allowed_cidrs: self.list(
                "listener-allowed-cidrs",
                "a CIDR such as 192.0.2.0/24",
                cidr,
            )?,
            allowed_subnets: self
                .list("listener-allowed-subnets", "a subnet's UUID", subnet)?
                .unwrap_or_default(),
            node_selector: self.parsed("node-selector", str::parse)?.unwrap_or_default(),
            timeouts: Timeouts {
                timeout_client_data_ms: self.number("timeout-client-data-ms", 50_000)?,
                timeout_member_connect_ms: self.number("timeout-member-connect-ms", 5000)?,
                timeout_member_data_ms: self.number("timeout-member-data-ms", 50_000)?,
            },
            monitor: MonitorSpec {
                kind: self.text("health-monitor-type", "tcp"),
                delay_s: self.number("health-monitor-delay-s", 2)?,
                timeout_s: self.number("health-monitor-timeout-s", 1)?,
                up_threshold: self.number("health-monitor-up-threshold", 2)?,
                down_threshold: self.number("health-monitor-down-threshold", 3)?,
                http,
            },
            unknown_http_options,
            hostname: self.non_empty("force-hostname"),
            ip_mode: ip_mode.map(|mode| mode.unwrap_or("Proxy")),
        })
    }
}

/// The options, and the keys that are not known.
fn http_options(text: &str) -> Result<(Option<HttpCheck>, Vec<String>), String> {
    const KEYS: [&str; 5] = ["expected_codes", "method", "url_path", "version", "host"];
    if text == "{}" {
        return Ok((None, Vec::new()));
    }
    let mut options: Map<String, Value> = serde_json::from_str(text)
        .map_err(|e| format!(r#"expected a JSON object such as {{"url_path": "/"}}: {e}"#))?;
    let unknown = options.keys().filter(|key| !KEYS.contains(&key.as_str())).cloned().collect();
    options.retain(|_, value| {
        !(value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty))
    });
    Ok((Some(serde_json::from_value(options.into()).map_err(|e| e.to_string())?), unknown))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(suffix: &str, value: &str) -> Result<Settings, BadAnnotation> {
        Annotations(&[(format!("{PREFIX}{suffix}"), value.to_owned())].into()).settings()
    }

    #[test]
    fn bad_value_names_its_annotation() {
        for (suffix, values) in [
            ("uuid", &["../servers", " "][..]),
            ("name", &[""]),
            ("vip-addresses", &["", "null", "{}", "[{}]", r#"[{"subnet": "a"}]"#]),
            ("floating-ips", &["null", "192.0.2.1/32", r#"["192.0.2.1"]"#, r#"["../x/32"]"#]),
            ("listener-allowed-cidrs", &["null", "[1]", r#"["10.0.0.0"]"#]),
            ("listener-allowed-subnets", &[r#"["10.0.0.0/8"]"#]),
            ("node-selector", &["a b"]),
            ("timeout-client-data-ms", &["", "5s", "-1", "99999999999"]),
            ("health-monitor-http", &["", "null", "[]", r#"{"expected_codes": [200]}"#]),
        ] {
            for value in values {
                let error = parse(suffix, value).expect_err(value).to_string();
                assert!(error.contains(&format!("{PREFIX}{suffix} ")), "{error}");
            }
        }
    }

    #[test]
    fn blank_and_zero_values_have_their_own_meanings() {
        assert_eq!(parse("listener-allowed-cidrs", " ").unwrap().allowed_cidrs, Some(vec![]));
        assert_eq!(parse("zone", "").unwrap().zone, None);
        assert_eq!(parse("flavor", "").unwrap().flavor, "");
        assert_eq!(parse("health-monitor-delay-s", "0").unwrap().monitor.delay_s, 2);
        assert!(parse("uuid", "").is_ok());
        assert!(parse("ip-mode", "").unwrap().ip_mode.is_err());
    }

    #[test]
    fn http_options_are_completed_unless_exactly_empty() {
        assert_eq!(parse("health-monitor-http", "{}").unwrap().monitor.http, None);
        let settings =
            parse("health-monitor-http", r#"{"host": "", "method": null, "path": "/x"}"#).unwrap();
        assert_eq!(settings.monitor.http, Some(HttpCheck::default()));
        assert_eq!(settings.unknown_http_options, ["path"]);
    }
}
