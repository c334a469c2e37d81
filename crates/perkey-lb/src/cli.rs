//! The command line.

use std::net::SocketAddr;
use std::time::Duration;

use clap::{Args, Parser};
use perkey_program::duration::timer;

use crate::selector::is_label_value;

const ENVIRONMENT: &str = "\
Environment:
  CLOUDSCALE_ACCESS_TOKEN  An API token of the cluster's project (required; read/write for `run`)
  CLOUDSCALE_API_URL       The root of the API [default: https://api.cloudscale.ch/]
  CLOUDSCALE_API_TIMEOUT   Seconds for each request [default: 20]
  KUBECONFIG               Else ~/.kube/config, else the pod's service account
  RUST_LOG                 What to log, such as perkey_lb=debug [default: info]";

/// Keeps one cloudscale.ch load balancer for each Kubernetes Service of type LoadBalancer.
#[derive(Parser)]
#[command(name = "perkey-lb", version, after_help = ENVIRONMENT)]
pub(crate) enum Command {
    /// Run the controller. Of several replicas, one leads.
    #[command(after_help = ENVIRONMENT)]
    Run(RunOptions),
    /// Print what `run` would change, and write nothing.
    #[command(after_help = ENVIRONMENT)]
    Plan(CommonOptions),
}

#[derive(Args, Clone)]
pub(crate) struct CommonOptions {
    /// Marks this cluster's balancers [default: the UID of the kube-system namespace]
    #[arg(long, value_name = "ID", value_parser = word)]
    pub cluster_id: Option<String>,
    /// Enforce loadBalancerSourceRanges on adopted balancers too
    #[arg(long)]
    pub enforce_source_ranges: bool,
}

#[derive(Args, Clone)]
pub(crate) struct RunOptions {
    #[command(flatten)]
    pub common: CommonOptions,
    /// Delete balancers with this cluster's tag that no Service owns or names
    #[arg(long)]
    pub delete_orphans: bool,
    /// How long a balancer may take to show up, to leave `changing`, or to go
    #[arg(long, value_name = "DURATION", default_value = "3m", value_parser = timer)]
    pub create_timeout: Duration,
    /// How often to look for drift and for orphans
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = timer)]
    pub drift_interval: Duration,
    /// How many Services to sync at a time
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..))]
    pub concurrency: u16,
    /// Serve /healthz, /readyz and /metrics here, such as 0.0.0.0:8080
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<SocketAddr>,
    /// Where the leader's Lease is kept
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system", value_parser = word)]
    pub claim_namespace: String,
    /// How long a dead leader's claim lasts
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = timer)]
    pub claim_ttl: Duration,
}

fn word(text: &str) -> Result<String, &'static str> {
    let expected =
        "expected 1 to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";
    is_label_value(text).then(|| text.to_owned()).ok_or(expected)
}

#[test]
fn run_needs_no_flag() {
    let Command::Run(options) = Command::parse_from(["perkey-lb", "run"]) else {
        panic!("not `run`")
    };
    assert_eq!((options.create_timeout.as_secs(), options.drift_interval.as_secs()), (180, 300));
    assert_eq!(options.claim_namespace, "kube-system");
    assert!(!options.delete_orphans && !options.common.enforce_source_ranges);
}
