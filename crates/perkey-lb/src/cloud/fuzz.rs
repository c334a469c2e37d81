//! The properties of the parsers of what the cloud sends.

use std::net::IpAddr;

use perkey_fuzz::Parser;
use reqwest::Url;

use super::client::{decode, root_url};
use super::throttle::{LONGEST_PAUSE, retry_after};
use super::{Balancer, RELEASED_TAG};

const BALANCER: &str = r#"{"uuid":"0a1b2c3d-0000-4000-8000-00000000000f","name":"a","status":"running",
    "zone":{"slug":"lpg1"},"flavor":{"slug":"lb-standard"},"created_at":"2030-01-01T00:00:00Z",
    "vip_addresses":[{"address":"192.0.2.1","subnet":null}],"tags":{"a":"b"}}"#;

pub(crate) fn parsers() -> [Parser; 4] {
    let pauses = ["30", "99999999999999999999999", "Tue, 01 Jan 2030 00:00:30 GMT"];
    [
        Parser::of_text("Retry-After", &pauses, |text| {
            let pause = retry_after(text, "2030-01-01T00:00:00Z".parse().unwrap());
            pause.map(|pause| assert!(pause <= LONGEST_PAUSE))
        }),
        Parser::of_text("API URL", &["https://api.test/", "http://[::1]:80/a"], api_url),
        Parser::of_text("released IPs", &["192.0.2.1,2001:db8::"], released_ips),
        Parser::of_bytes("balancer", &[BALANCER], |bytes| decode::<Balancer>(bytes).ok().map(drop)),
    ]
}

/// A path can be appended to it.
fn api_url(text: &str) -> Option<()> {
    let root = root_url(text).ok()?;
    let url = Url::parse(&format!("{}/v1/", root.as_str().trim_end_matches('/'))).unwrap();
    assert!(url.origin() == root.origin() && url.path().ends_with("/v1/"));
    Some(())
}

fn released_ips(text: &str) -> Option<()> {
    let read = |text: &str| {
        let tags = [(RELEASED_TAG.to_owned(), text.to_owned())].into();
        Balancer { tags, ..Balancer::default() }.released_ips()
    };
    let ips = read(text);
    assert_eq!(read(&Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(",")), ips);
    ips.first().map(drop)
}
