//! The configuration file, which is demux-snapshotter's.

mod keys;
#[cfg(test)]
mod tests;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use toml::Value;
use tracing::Level;

use self::keys::{Keys, duration, port, switch, text};

const LARGEST_FILE: u64 = 1 << 20;
/// What `sockaddr_un` has room for.
pub(crate) const LONGEST_SOCKET_PATH: usize = 107;

#[derive(Debug, PartialEq)]
pub(crate) struct Config {
    pub(crate) network: Network,
    pub(crate) address: String,
    pub(crate) resolver: Url,
    pub(crate) dialer: Dialer,
    /// Absent if VMs are not checked.
    pub(crate) check_interval: Option<Duration>,
    pub(crate) call_timeout: Duration,
    pub(crate) lock_timeout: Duration,
    pub(crate) gc_timeout: Duration,
    /// Absent if metrics are off.
    pub(crate) metrics: Option<Metrics>,
    pub(crate) log_level: Level,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Network {
    Unix,
    Tcp,
    Tcp4,
    Tcp6,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Dialer {
    pub(crate) timeout: Duration,
    pub(crate) retry_interval: Duration,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Metrics {
    /// Absent for loopback.
    pub(crate) host: Option<String>,
    pub(crate) ports: RangeInclusive<u16>,
    /// Absent if discovery is off, and 0 for any free port.
    pub(crate) discovery_port: Option<u16>,
}

impl Config {
    pub(crate) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= LARGEST_FILE, "it is larger than 1 MiB");
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        Self::parse(text.context("it is not UTF-8 text; save it as UTF-8")?, warnings)
    }

    pub(crate) fn parse(file: &str, warnings: &mut Vec<String>) -> Result<Self> {
        let mut reader = Reader { keys: Keys::parse(file)?, warnings };
        let (network, address) = reader.listener()?;
        let kind = reader.keys.take("snapshotter.proxy.address.resolver.type", resolver_type)?;
        let resolver = reader.keys.take("snapshotter.proxy.address.resolver.address", url)?;
        let dialer = Dialer {
            timeout: reader.duration_or("snapshotter.dialer.timeout", 5000)?,
            retry_interval: reader.duration_or("snapshotter.dialer.retry_interval", 100)?,
        };
        let check_interval = reader.check_interval()?;
        let call_timeout = reader.duration_or("snapshotter.call_timeout", 30 * 60_000)?;
        // stargz may wait 10 s for a prefetch before it answers a container's Prepare.
        let lock_timeout = reader.duration_or("snapshotter.lock_timeout", 12_000)?;
        let gc_timeout = reader.duration_or("snapshotter.gc.timeout", 1000)?;
        let metrics = reader.metrics()?;
        let log_level = reader.log_level()?;
        reader
            .warnings
            .extend(reader.keys.into_unknown().map(|key| format!("unknown key {key} is ignored")));

        kind.context("snapshotter.proxy.address.resolver.type is missing; set it to \"http\"")?;
        let resolver = resolver.context(
            "snapshotter.proxy.address.resolver.address is missing; set it to the resolver's URL",
        )?;
        Ok(Self {
            network,
            address,
            resolver,
            dialer,
            check_interval,
            call_timeout,
            lock_timeout,
            gc_timeout,
            metrics,
            log_level,
        })
    }
}

struct Reader<'a> {
    keys: Keys,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    fn duration_or(&mut self, key: &str, milliseconds: u64) -> Result<Duration> {
        Ok(self.keys.take(key, duration)?.unwrap_or(Duration::from_millis(milliseconds)))
    }

    /// Takes a key with two spellings. The first is the one that demux-snapshotter reads, so it wins.
    fn either<T: PartialEq>(
        &mut self,
        key: &str,
        other: &str,
        read: fn(&Value) -> Result<T>,
    ) -> Result<Option<T>> {
        let (first, second) = (self.keys.take(key, read)?, self.keys.take(other, read)?);
        if first.is_some() && second.is_some() && first != second {
            self.warnings.push(format!("{other} is ignored, since {key} is set"));
        }
        Ok(first.or(second))
    }

    /// Takes a key of a feature that may be off. A bad value is then only worth a warning.
    fn of_feature<T>(
        &mut self,
        on: bool,
        key: &str,
        read: fn(&Value) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.keys.take(key, read) {
            Err(error) if !on => {
                self.warnings.push(format!("{error:#}"));
                Ok(None)
            }
            outcome => outcome,
        }
    }

    fn listener(&mut self) -> Result<(Network, String)> {
        let network =
            self.either("snapshotter.listener.network", "snapshotter.listener.type", network)?;
        let network = network.unwrap_or(Network::Unix);
        let address = self.keys.take("snapshotter.listener.address", text)?;
        let address =
            address.unwrap_or_else(|| "/var/lib/demux-snapshotter/snapshotter.sock".into());
        if network == Network::Unix {
            ensure!(
                (1..=LONGEST_SOCKET_PATH).contains(&address.len())
                    && !address.contains('\0')
                    && !address.contains("://"),
                "snapshotter.listener.address: expected a socket's path of 1 to {LONGEST_SOCKET_PATH} bytes"
            );
        } else {
            ensure!(
                address
                    .rsplit_once(':')
                    .is_some_and(|(host, port)| !host.contains('/') && port.parse::<u16>().is_ok()),
                "snapshotter.listener.address: a TCP listener needs HOST:PORT, such as \"127.0.0.1:7000\""
            );
        }
        Ok((network, address))
    }

    fn check_interval(&mut self) -> Result<Option<Duration>> {
        let on = self
            .keys
            .take("snapshotter.cache.evict_on_connection_failure", switch)?
            .unwrap_or(true);
        let interval =
            self.of_feature(on, "snapshotter.cache.poll_connection_frequency", duration)?;
        Ok(on.then(|| interval.unwrap_or(Duration::from_secs(60))))
    }

    fn metrics(&mut self) -> Result<Option<Metrics>> {
        const PORT: &str = "snapshotter.metrics.service_discovery_port";
        let on = self.keys.take("snapshotter.metrics.enable", switch)?.unwrap_or(false);
        let host = self.of_feature(on, "snapshotter.metrics.host", host)?.flatten();
        let ports = self.of_feature(on, "snapshotter.metrics.port_range", port_range)?;
        let discovery =
            self.keys.take("snapshotter.metrics.service_discovery.enable", switch)?.unwrap_or(true);
        let port =
            self.either(PORT, "snapshotter.metrics.service_discovery.port", port)?.unwrap_or(0);
        if !on {
            return Ok(None);
        }
        let ports = ports.context(
            "snapshotter.metrics.port_range is missing; with metrics on, set it to \"LOW-HIGH\"",
        )?;
        Ok(Some(Metrics { host, ports, discovery_port: discovery.then_some(port) }))
    }

    fn log_level(&mut self) -> Result<Level> {
        let name = self.keys.take("debug.logLevel", text)?.unwrap_or_default();
        let level = perkey_program::log::level(&name);
        if level.is_none() && !name.is_empty() {
            self.warnings.push(format!(
                "debug.logLevel: {name:?} is not error, warn, info, debug or trace; using info"
            ));
        }
        Ok(level.unwrap_or(Level::INFO))
    }
}

fn network(value: &Value) -> Result<Network> {
    Ok(match text(value)?.to_lowercase().as_str() {
        "unix" => Network::Unix,
        "tcp" => Network::Tcp,
        "tcp4" => Network::Tcp4,
        "tcp6" => Network::Tcp6,
        other => bail!("expected unix, tcp, tcp4 or tcp6; found {other:?}"),
    })
}

fn resolver_type(value: &Value) -> Result<()> {
    let kind = text(value)?;
    ensure!(kind.eq_ignore_ascii_case("http"), "the only type is \"http\"; found {kind:?}");
    Ok(())
}

fn url(value: &Value) -> Result<Url> {
    const EXPECTED: &str = "expected a URL such as \"http://127.0.0.1:10001\"";
    let address = text(value)?;
    ensure!(!address.starts_with('/'), EXPECTED);
    let url =
        Url::parse(&if address.contains("://") { address } else { format!("http://{address}") })
            .context(EXPECTED)?;
    ensure!(matches!(url.scheme(), "http" | "https"), EXPECTED);
    Ok(url)
}

fn host(value: &Value) -> Result<Option<String>> {
    let written = text(value)?;
    let host = written.trim_start_matches('[').trim_end_matches(']');
    let is_name = host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte));
    ensure!(
        is_name || host.parse::<IpAddr>().is_ok(),
        "expected an IP address or a host name, with no port; found {written:?}"
    );
    Ok((!host.is_empty()).then(|| host.to_owned()))
}

fn port_range(value: &Value) -> Result<RangeInclusive<u16>> {
    let range = value.as_str().and_then(|range| range.split_once('-'));
    let range =
        range.and_then(|(low, high)| Some(low.trim().parse().ok()?..=high.trim().parse().ok()?));
    range
        .filter(|range| *range.start() > 0 && !range.is_empty())
        .context("expected \"LOW-HIGH\" with 0 < LOW <= HIGH <= 65535, such as \"9000-9999\"")
}

fn format_duration(duration: Duration) -> String {
    format!("{:#}", jiff::SignedDuration::try_from(duration).unwrap_or(jiff::SignedDuration::MAX))
}

/// The settings in force, for a person to read.
impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let network = format!("{:?}", self.network).to_lowercase();
        writeln!(f, "listener:           {network} {:?}", self.address)?;
        // The origin leaves out any password.
        writeln!(
            f,
            "resolver:           {}{}",
            self.resolver.origin().ascii_serialization(),
            self.resolver.path()
        )?;
        let (timeout, retry) =
            (format_duration(self.dialer.timeout), format_duration(self.dialer.retry_interval));
        writeln!(f, "dials:              up to {timeout}, retried every {retry}")?;
        writeln!(f, "calls:              up to {}", format_duration(self.call_timeout))?;
        writeln!(f, "calls under a lock: up to {}", format_duration(self.lock_timeout))?;
        writeln!(
            f,
            "garbage collection: up to {} per VM and call",
            format_duration(self.gc_timeout)
        )?;
        let checks =
            self.check_interval.map(|interval| format!("every {}", format_duration(interval)));
        writeln!(f, "health checks:      {}", checks.as_deref().unwrap_or("off"))?;
        let metrics = self.metrics.as_ref().map(|Metrics { host, ports, discovery_port }| {
            let discovery = discovery_port.map_or("off".into(), |port| format!("on port {port}"));
            let host = host.as_deref().unwrap_or("127.0.0.1");
            format!("{host}, ports {}-{}, discovery {discovery}", ports.start(), ports.end())
        });
        writeln!(f, "metrics:            {}", metrics.as_deref().unwrap_or("off"))?;
        writeln!(f, "log level:          {}", self.log_level.as_str().to_lowercase())
    }
}
