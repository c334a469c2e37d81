//! The properties of the parsers.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use perkey_fuzz::{Parser, lines};

use crate::annotations::{Annotations, PREFIX};
use crate::cli::{Controllers, Listen};
use crate::nodes::addresses::{PROVIDED_IP, provided};
use crate::selector::Selector;
use crate::servers::parse_provider_id;
use crate::service::Attempt;

const UUID: &str = "0a1b2c3d-0000-4000-8000-00000000000f";

#[test]
fn any_input_is_read_or_refused() {
    let annotations = [
        format!("uuid\n{UUID}"),
        format!("vip-addresses\n[{{\"Subnet\": \"{UUID}\", \"address\": \"10.0.0.1\"}}]"),
        format!("listener-allowed-subnets\n[\"{UUID}\", null]"),
        "floating-ips\n[\"192.0.2.1/32\", \"2001:db8::\"]".into(),
        "listener-allowed-cidrs\n[\"10.0.0.0/8\"]".into(),
        "node-selector\na=b".into(),
        "health-monitor-delay-s\n12".into(),
        "health-monitor-http\n{\"url_path\": \"/\", \"expected_codes\": [\"200\"], \"x\": 1}"
            .into(),
        "ip-mode\nVIP".into(),
        "name\nshop".into(),
    ];
    let parsers = [
        Parser::of_text("annotation", &annotations, annotation),
        Parser::of_text("selector", &["x.io/a==b,c notin (d, e),!f,g>1,h,i!=,j in(k)"], selector),
        Parser::of_text("intent", &["a-1/00000000000000ff"], intent),
        Parser::of_text("provider id", &[format!("cloudscale://{UUID}")], provider_id),
        Parser::of_text("provided IP", &["10.0.0.1", "fd00::1, ::ffff:10.0.0.1"], provided_ip),
        Parser::of_text("--controllers", &["*,-service", "cloud-node,route"], controllers),
        Parser::of_text("--listen", &["localhost:8080", "[::]:8080", "0.0.0.0:8080"], listen),
    ];
    perkey_fuzz::run(parsers.into_iter().chain(crate::cloud::fuzz::parsers()));
}

/// The lines are the end of an annotation's name, and its value. A refusal names that annotation.
fn annotation(text: &str) -> Option<()> {
    let [suffix, value] = lines(text);
    let name = format!("{PREFIX}{suffix}");
    let settings = Annotations(&[(name.clone(), value.to_owned())].into()).settings();
    let settings = settings.inspect_err(|error| assert!(error.to_string().contains(&name))).ok()?;
    assert!(settings.monitor.delay_s > 0 && settings.udp_monitor.timeout_s > 0);
    // An empty list admits everyone, so no list with an entry may be read as one.
    assert!(settings.allowed_cidrs.is_none_or(|cidrs| !cidrs.is_empty() || !value.contains('"')));
    Some(())
}

/// A further term is read as one, and narrows the selection.
fn selector(text: &str) -> Option<()> {
    let read: Selector = text.parse().ok()?;
    if !text.trim().is_empty() {
        let narrower: Selector = format!("{text},g>1").parse().unwrap();
        for (value, is_above) in [("1", false), ("2", true)] {
            let labels = BTreeMap::from([("g".to_owned(), value.to_owned())]);
            assert_eq!(narrower.matches(&labels), read.matches(&labels) && is_above);
        }
    }
    Some(())
}

fn intent(text: &str) -> Option<()> {
    let attempt = Attempt::parse(text, "a-1");
    assert_eq!(attempt.is_some(), text.starts_with("a-1/"));
    assert_eq!(Attempt::parse(&attempt?.annotation("a-1"), "a-1"), attempt);
    Some(())
}

fn provider_id(text: &str) -> Option<()> {
    let (uuid, plain) = (parse_provider_id(text)?, text.to_lowercase().replace('-', ""));
    assert!(plain.contains("cloudscale") && plain.contains(&uuid.simple().to_string()));
    Some(())
}

/// It is one address, or one of each family.
fn provided_ip(text: &str) -> Option<()> {
    let mut node = Node::default();
    node.metadata.annotations = Some([(PROVIDED_IP.to_owned(), text.to_owned())].into());
    let ips = provided(&node).ok()?;
    assert_eq!(ips.len(), text.split(',').count());
    assert!(ips.len() == 1 || (ips.len() == 2 && ips[0].is_ipv4() != ips[1].is_ipv4()));
    Some(())
}

fn controllers(text: &str) -> Option<()> {
    let read: Controllers = text.parse().ok()?;
    assert_eq!(read.to_string().parse(), Ok(read));
    Some(())
}

fn listen(text: &str) -> Option<()> {
    match text.parse().ok()? {
        Listen::Localhost(_) => assert!(text.starts_with("localhost:")),
        Listen::Address(address) => assert_eq!(text.parse(), Ok(address)),
    }
    Some(())
}
