//! Chooses a proxy from `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Go does.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;

pub(crate) struct Proxy {
    /// May hold a password.
    pub(crate) url: Uri,
    pub(crate) authorization: Option<HeaderValue>,
}

pub(crate) fn for_target(target: &Uri) -> Result<Option<Proxy>> {
    choose(target, |name| std::env::var(name).ok())
}

pub(crate) fn is_local(target: &Uri) -> bool {
    let host = bare_host(target);
    host.eq_ignore_ascii_case("localhost")
        || host
            .parse::<IpAddr>()
            .is_ok_and(|ip| ip.to_canonical().is_loopback() || ip.is_unspecified())
}

/// The host without the brackets of an IPv6 address.
pub(crate) fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn choose(target: &Uri, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&environment).find(|v| !v.is_empty())
    };
    let name = if target.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let exempt = variable("NO_PROXY").unwrap_or_default();
    // The matcher lets `*` stand for names only, not for addresses.
    let Some(mut url) = variable(name).filter(|_| !is_local(target) && exempt.trim() != "*") else {
        return Ok(None);
    };
    if !url.contains("://") {
        url.insert_str(0, "http://");
    }
    let parsed = url.parse().map_err(|_| anyhow!("{name} is not a URL"))?;
    let chosen = Matcher::builder().all(url).no(exempt).build().intercept(target);
    Ok(chosen.map(|chosen| Proxy { url: parsed, authorization: chosen.basic_auth().cloned() }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(target: &'static str, environment: &[(&str, &str)]) -> Option<String> {
        let lookup = |name: &str| {
            environment.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
        };
        choose(&Uri::from_static(target), lookup).unwrap().map(|proxy| proxy.url.to_string())
    }

    #[test]
    fn scheme_picks_the_variable_in_either_case() {
        let environment =
            [("https_proxy", "u:p@secure.test:1"), ("HTTP_PROXY", "http://plain.test:2")];
        assert_eq!(chosen("https://192.0.2.1", &environment).unwrap(), "http://u:p@secure.test:1/");
        assert_eq!(chosen("http://192.0.2.1", &environment).unwrap(), "http://plain.test:2/");
        assert_eq!(chosen("https://192.0.2.1", &environment[1..]), None);
    }

    #[test]
    fn loopback_and_no_proxy_are_exempt() {
        let proxy = ("HTTPS_PROXY", "proxy.test:1");
        for target in
            ["https://127.0.0.2:1", "https://[::1]:1", "https://localhost", "https://0.0.0.0"]
        {
            assert_eq!(chosen(target, &[proxy]), None, "{target}");
        }
        for exempt in ["192.0.2.0/24", "other.test, 192.0.2.1", "*"] {
            assert_eq!(
                chosen("https://192.0.2.1:443", &[proxy, ("NO_PROXY", exempt)]),
                None,
                "{exempt}"
            );
        }
        assert!(chosen("https://192.0.2.1:443", &[proxy, ("NO_PROXY", "192.0.2.2")]).is_some());
    }
}
