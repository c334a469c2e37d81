use super::*;

const RESOLVER: &str =
    "snapshotter.proxy.address.resolver = { type = 'http', address = '127.0.0.1:10001' }\n";
const METRICS: &str =
    "snapshotter.metrics.enable = true\nsnapshotter.metrics.port_range = '9000-9999'\n";

fn parse(extra: &str) -> (Config, Vec<String>) {
    let mut warnings = Vec::new();
    (Config::parse(&format!("{RESOLVER}{extra}"), &mut warnings).unwrap(), warnings)
}

#[test]
fn only_the_resolver_is_required() {
    let expected = Config {
        network: Network::Unix,
        address: "/var/lib/demux-snapshotter/snapshotter.sock".into(),
        resolver: "http://127.0.0.1:10001".parse().unwrap(),
        dialer: Dialer {
            timeout: Duration::from_secs(5),
            retry_interval: Duration::from_millis(100),
        },
        check_interval: Some(Duration::from_secs(60)),
        call_timeout: Duration::from_secs(1800),
        lock_timeout: Duration::from_secs(12),
        gc_timeout: Duration::from_secs(1),
        metrics: None,
        log_level: Level::INFO,
    };
    assert_eq!(parse(""), (expected, vec![]));
}

#[test]
fn both_spellings_mean_the_same() {
    let common = format!("{METRICS}snapshotter.listener.address = '127.0.0.1:7000'\n");
    let read = "snapshotter.listener.network = 'tcp'\nsnapshotter.metrics.service_discovery_port = 8080\ndebug.logLevel = 'warn'";
    let documented = "snapshotter.listener.type = 'tcp'\n\
        snapshotter.metrics.service_discovery = { enable = true, port = 8080 }\ndebug.loglevel = 'WARNING'";
    let (config, warnings) = parse(&format!("{common}{read}"));
    assert_eq!((config.network, config.log_level, warnings.len()), (Network::Tcp, Level::WARN, 0));
    assert_eq!(
        config.metrics,
        Some(Metrics { host: None, ports: 9000..=9999, discovery_port: Some(8080) })
    );
    assert_eq!(parse(&format!("{common}{documented}")), (config, warnings));
}

#[test]
fn go_durations_are_understood() {
    let cases = [
        ("1m30s", 90e6),
        ("1.5h", 5.4e9),
        ("100ms", 1e5),
        ("+.5s", 5e5),
        ("7us", 7.0),
        ("7\u{b5}s", 7.0),
        ("7\u{3bc}s", 7.0),
        ("5M", 3e8),
    ];
    for (written, microseconds) in cases {
        let (config, _) = parse(&format!("snapshotter.dialer.timeout = '{written}'"));
        assert_eq!(config.dialer.timeout, Duration::from_micros(microseconds as u64), "{written}");
    }
}

#[test]
fn doubtful_keys_get_a_warning_that_names_them() {
    for (extra, named) in [
        ("snapshotter.dialer.timeuot = '1s'", "snapshotter.dialer.timeuot"),
        ("snapshotter.metrics = true", "snapshotter.metrics"),
        ("debug.logLevel = 'loud'", "debug.logLevel"),
        ("snapshotter.listener = { network = 'unix', type = 'tcp' }", "snapshotter.listener.type"),
        ("snapshotter.metrics.port_range = 'none'", "snapshotter.metrics.port_range"),
        (
            "snapshotter.cache = { evict_on_connection_failure = false, poll_connection_frequency = '' }",
            "poll_connection_frequency",
        ),
    ] {
        let (_, warnings) = parse(extra);
        assert!(matches!(&warnings[..], [only] if only.contains(named)), "{extra}: {warnings:?}");
    }
}

#[test]
fn bad_values_are_refused_with_their_key() {
    let cases: [(&str, &[&str]); 9] = [
        ("listener.network", &["'udp'", "1"]),
        ("listener.address", &["''", "'unix:///run/a.sock'", &format!("'{}'", "/x".repeat(54))]),
        ("dialer.timeout", &["5", "'5'", "'-1s'", "'0s'", "'1,5s'", "'999999999999h'", "''"]),
        ("cache.evict_on_connection_failure", &["'yes'"]),
        ("metrics.port_range", &["'0-5'", "'9-8'", "'1-65536'", "9000", "'9000'"]),
        ("metrics.host", &["'127.0.0.1:80'", "'http://a'"]),
        ("metrics.service_discovery_port", &["-1", "65536", "'x'"]),
        ("proxy.address.resolver.type", &["'dns'"]),
        (
            "proxy.address.resolver.address",
            &["''", "'unix:///a'", "'/run/a.sock'", "'127.0.0.1:99999'"],
        ),
    ];
    for (key, values) in cases {
        for value in values {
            let file = format!("snapshotter.metrics.enable = true\nsnapshotter.{key} = {value}");
            let error = format!("{:#}", Config::parse(&file, &mut Vec::new()).unwrap_err());
            assert!(error.starts_with(&format!("snapshotter.{key}: ")), "{key} = {value}: {error}");
        }
    }
}

#[test]
fn password_is_never_shown() {
    let file = RESOLVER.replace("127.0.0.1", "http://user:hunter2@127.0.0.1");
    assert!(!Config::parse(&file, &mut Vec::new()).unwrap().to_string().contains("hunter2"));
    for broken in [file.replace("10001'", "10001"), file.replace("10001", "port")] {
        assert!(
            !format!("{:#}", Config::parse(&broken, &mut Vec::new()).unwrap_err())
                .contains("hunter2")
        );
    }
}

#[test]
fn file_saved_on_windows_or_spaced_otherwise_means_the_same() {
    let clean = include_str!("../../../../deploy/snapshotter/config.toml");
    let read = |text: &str| {
        let mut warnings = Vec::new();
        (Config::parse(text, &mut warnings).unwrap(), warnings)
    };
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
    for text in [windows, clean.replace(" = ", "="), clean.replace('\n', " \t\n\t")] {
        assert_eq!(read(&text), read(clean));
    }
}

#[test]
fn any_sum_of_go_parts_is_read_exactly() {
    let units = [
        ("us", 1),
        ("\u{b5}s", 1),
        ("ms", 1000),
        ("s", 1_000_000),
        ("m", 60_000_000),
        ("h", 3_600_000_000),
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let (mut written, mut nanoseconds) = (String::new(), 0);
        for _ in 0..rng.u8(1..4) {
            let ((unit, microseconds), tenths) = (rng.choice(units).unwrap(), rng.u64(1..2000));
            written += &format!("{}.{}{unit}", tenths / 10, tenths % 10).replace(".0", "");
            nanoseconds += tenths * microseconds * 100;
        }
        let read = duration(&written.as_str().into()).unwrap();
        assert_eq!(read, Duration::from_nanos(nanoseconds), "{written}");
    }
}
