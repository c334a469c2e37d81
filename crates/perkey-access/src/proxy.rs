//! Chooses a proxy from `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, as Go does.

use std::net::IpAddr;

use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;

use crate::Error;

/// A proxy.
#[derive(Clone)]
pub struct Proxy {
    /// Without a user name or password.
    pub url: Uri,
    /// For an HTTP proxy that has a user name.
    pub authorization: Option<HeaderValue>,
    /// The user name and password for a SOCKS proxy that has them.
    pub login: Option<(String, String)>,
}

impl std::fmt::Debug for Proxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Proxy").field(&self.url).finish()
    }
}

impl Proxy {
    /// `source` names the setting, since its value may hold a password.
    pub(crate) fn parse(source: &str, url: &str) -> Result<Self, Error> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        // Go ends the login at the last `@`, and the matcher at the first.
        let url = match rest.rsplit_once('@') {
            None => format!("{scheme}://{rest}"),
            Some((login, _)) if login.contains(['/', '?', '#']) => {
                return Err(Error::new(format!(
                    "{source} has /, ? or # in its login; write them as %2F, %3F and %23"
                )));
            }
            Some((login, host)) => format!("{scheme}://{}@{host}", login.replace('@', "%40")),
        };
        let chosen =
            Matcher::builder().all(url).build().intercept(&Uri::from_static("https://any"));
        let chosen = chosen.filter(|it| {
            matches!(it.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
        });
        let chosen = chosen
            .ok_or_else(|| Error::new(format!("{source} is not an http, https or socks5 URL")))?;
        let login = chosen.raw_auth().map(|(user, password)| (user.into(), password.into()));
        Ok(Self { url: chosen.uri().clone(), authorization: chosen.basic_auth().cloned(), login })
    }
}

/// The proxy that the environment names for `target`, if any.
///
/// # Errors
///
/// If it is not a URL of a known kind.
pub fn for_target(target: &Uri) -> Result<Option<Proxy>, Error> {
    choose(target, |name| std::env::var(name).ok())
}

fn is_local(target: &Uri) -> bool {
    let host = bare_host(target);
    host.eq_ignore_ascii_case("localhost")
        || host
            .parse::<IpAddr>()
            .is_ok_and(|ip| ip.to_canonical().is_loopback() || ip.is_unspecified())
}

/// The host without the brackets of an IPv6 address.
pub fn bare_host(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

pub(crate) fn choose(
    target: &Uri,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, Error> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().filter_map(&environment).find(|v| !v.is_empty())
    };
    let name = if target.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let exempt = variable("NO_PROXY").unwrap_or_default();
    // The matcher lets `*` stand for names only, not for addresses.
    let exempt_all = is_local(target) || exempt.split(',').any(|part| part.trim() == "*");
    // A proxy that is never used need not be valid.
    let applies =
        Matcher::builder().all("http://any").no(exempt).build().intercept(target).is_some();
    variable(name)
        .filter(|_| applies && !exempt_all)
        .map(|url| Proxy::parse(name, &url))
        .transpose()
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
        assert_eq!(chosen("https://192.0.2.1", &environment).unwrap(), "http://secure.test:1/");
        assert_eq!(chosen("http://192.0.2.1", &environment).unwrap(), "http://plain.test:2/");
        assert_eq!(chosen("https://192.0.2.1", &environment[1..]), None);
    }

    #[test]
    fn no_part_of_a_password_is_taken_for_the_host() {
        let proxy = Proxy::parse("X", "socks5://me@corp:p@ss@proxy.test:1").unwrap();
        assert_eq!(proxy.url, "socks5://proxy.test:1/");
        assert_eq!(proxy.login, Some(("me@corp".into(), "p@ss".into())));
        let error = Proxy::parse("X", "me:12/ss@proxy.test").unwrap_err().to_string();
        assert!(error.contains("%2F") && !error.contains("12"), "{error}");
    }

    #[test]
    fn loopback_and_no_proxy_are_exempt() {
        let proxy = ("HTTPS_PROXY", "proxy.test:1");
        for target in
            ["https://127.0.0.2:1", "https://[::1]:1", "https://localhost", "https://0.0.0.0"]
        {
            assert_eq!(chosen(target, &[proxy]), None, "{target}");
        }
        for exempt in ["192.0.2.0/24", "other.test, 192.0.2.1", "192.0.2.1,", "*", "a.test,*"] {
            assert_eq!(
                chosen("https://192.0.2.1:443", &[proxy, ("NO_PROXY", exempt)]),
                None,
                "{exempt}"
            );
        }
        assert!(chosen("https://192.0.2.1:443", &[proxy, ("NO_PROXY", "192.0.2.2")]).is_some());
    }
}
