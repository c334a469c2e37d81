use serde_json::json;

use super::*;

const SUBNET: &str = "aaaaaaaa-0000-4000-8000-000000000001";

fn parse(suffix: &str, value: &str) -> Result<Settings, BadAnnotation> {
    Annotations(&[(format!("{PREFIX}{suffix}"), value.to_owned())].into()).settings()
}

#[test]
fn bad_value_names_its_annotation() {
    for (suffix, values) in [
        ("uuid", &["../servers"][..]),
        ("name", &[""]),
        ("vip-addresses", &["", "{}", "[{}]", r#"[{"subnet": "a"}]"#]),
        ("floating-ips", &["192.0.2.1/32", "[null]", r#"["../x/32"]"#]),
        ("listener-allowed-cidrs", &["[1]", "[null]", r#"[""]"#, r#"["10.0.0.0"]"#]),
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
    assert_eq!(parse("listener-allowed-cidrs", "null").unwrap().allowed_cidrs, None);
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

#[test]
fn odd_spellings_mean_the_same_as_plain_ones() {
    for (suffix, odd, plain) in [
        ("floating-ips", "null", "[]"),
        ("vip-addresses", "null", "[]"),
        ("listener-allowed-subnets", "null\n", "[]"),
        (
            "listener-allowed-subnets",
            &json!([SUBNET, "", null, "old"]).to_string(),
            &json!([SUBNET]).to_string(),
        ),
        (
            "vip-addresses",
            &json!([{ "Subnet": SUBNET, "ADDRESS": null }]).to_string(),
            &json!([{ "subnet": SUBNET }]).to_string(),
        ),
        (
            "health-monitor-http",
            r#"{"URL_Path": "/a", "Method": "head"}"#,
            r#"{"url_path": "/a", "method": "HEAD"}"#,
        ),
        ("health-monitor-type", "HTTP\n", "http"),
        ("pool-protocol", "ProxyV2", "proxyv2"),
        ("zone", " LPG1", "lpg1"),
        ("timeout-client-data-ms", "+007\r\n", "7"),
        ("timeout-client-data-ms", "-0", "0"),
    ] {
        let read = |value| format!("{:?}", parse(suffix, value).unwrap());
        assert_eq!(read(odd), read(plain), "{suffix}");
    }
}

#[test]
fn floating_ip_is_known_by_its_address_whatever_follows() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let address = match rng.bool() {
            true => IpAddr::from(rng.u32(..).to_be_bytes()),
            false => IpAddr::from(rng.u128(..).to_be_bytes()),
        };
        let texts = json!([address, format!("{address}/{}", rng.u8(..)).to_uppercase()]);
        let names = parse("floating-ips", &texts.to_string()).unwrap().floating_ips;
        assert_eq!(Vec::from_iter(names.iter().map(|name| name.address)), [address; 2]);
    }
}

#[test]
fn udp_monitor_follows_the_annotations_that_are_set() {
    let udp = |suffix, value| {
        let MonitorSpec { kind, delay_s, timeout_s, .. } =
            parse(suffix, value).unwrap().udp_monitor;
        format!("{kind} {delay_s} {timeout_s}")
    };
    assert_eq!(udp("zone", ""), "udp-connect 3 2");
    assert_eq!(udp("health-monitor-delay-s", "1"), "udp-connect 1 1");
    assert_eq!(udp("health-monitor-type", "ping"), "ping 2 1");
}
