//! The command line.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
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

/// A cloud controller manager for cloudscale.ch: one load balancer for each Service, and Nodes that follow their servers.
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
    /// What to run: * for all, or a list of service-lb-controller, cloud-node-controller and
    /// cloud-node-lifecycle-controller, with -NAME to leave one out
    #[arg(
        long,
        value_name = "LIST",
        default_value = "service-lb-controller",
        allow_hyphen_values = true
    )]
    pub controllers: Controllers,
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
    /// Serve /healthz, /readyz and /metrics here, such as `[::]:8080` or `localhost:8080`, which take IPv4 and IPv6
    #[arg(long, value_name = "ADDRESS")]
    pub listen: Option<Listen>,
    /// How often to bring the Nodes' addresses and labels up to date
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = timer)]
    pub node_status_update_frequency: Duration,
    /// How often to check the servers of Nodes that are not ready
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = timer)]
    pub node_monitor_period: Duration,
    /// Where the leader's Lease is kept
    #[arg(long, value_name = "NAMESPACE", default_value = "kube-system", value_parser = word)]
    pub claim_namespace: String,
    /// How long a dead leader's claim lasts
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = timer)]
    pub claim_ttl: Duration,
}

/// Which of upstream's controllers this process stands in for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Controllers {
    pub service: bool,
    pub node: bool,
    pub lifecycle: bool,
}

/// Upstream's names, each with its older form. The cloud has no routes, so the last does nothing, there as here.
const CONTROLLERS: [[&str; 2]; 4] = [
    ["service-lb-controller", "service"],
    ["cloud-node-controller", "cloud-node"],
    ["cloud-node-lifecycle-controller", "cloud-node-lifecycle"],
    ["node-route-controller", "route"],
];

impl Controllers {
    pub(crate) fn has_node_work(self) -> bool {
        self.node || self.lifecycle
    }

    pub(crate) fn are_all(self) -> bool {
        self.service && self.node && self.lifecycle
    }
}

impl FromStr for Controllers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut has_star, mut chosen) = (false, [None; 4]);
        for entry in text.split(',').map(str::trim) {
            let name = entry.strip_prefix('-').unwrap_or(entry);
            match CONTROLLERS.iter().position(|names| names.contains(&name)) {
                // As upstream has it, the first mention counts.
                Some(index) => drop(chosen[index].get_or_insert(name == entry)),
                None if entry == "*" => has_star = true,
                None => {
                    let all = Self { service: true, node: true, lifecycle: true };
                    return Err(format!("there is no controller {name:?}; choose from *,{all}"));
                }
            }
        }
        let [service, node, lifecycle, _] = chosen.map(|choice| choice.unwrap_or(has_star));
        if !(service || node || lifecycle) {
            return Err("that leaves no controller; to run all but one, write *,-NAME".into());
        }
        Ok(Self { service, node, lifecycle })
    }
}

impl fmt::Display for Controllers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chosen = CONTROLLERS.iter().zip([self.service, self.node, self.lifecycle]);
        f.write_str(
            &Vec::from_iter(chosen.filter(|(_, is_on)| *is_on).map(|([name, _], _)| *name))
                .join(","),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Listen {
    Address(SocketAddr),
    /// This port on the loopback address of each family.
    Localhost(u16),
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let listen = match text.strip_prefix("localhost:") {
            Some(port) => port.parse().ok().map(Self::Localhost),
            None => text.parse().ok().map(Self::Address),
        };
        listen.ok_or(
            "expected an address and a port, such as [::]:8080, 10.0.0.1:8080 or localhost:8080",
        )
    }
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
    assert_eq!(
        options.common.controllers,
        Controllers { service: true, node: false, lifecycle: false }
    );
}

#[test]
fn controllers_are_chosen_as_upstream_chooses_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (has_star, choices) = (rng.bool(), [(); 4].map(|()| rng.bool().then(|| rng.bool())));
        let mut entries = Vec::from_iter(has_star.then(|| "*".to_owned()));
        for (names, choice) in CONTROLLERS.iter().zip(choices) {
            entries.extend(
                choice.map(|on| format!("{}{}", if on { "" } else { "-" }, names[rng.usize(..2)])),
            );
        }
        rng.shuffle(&mut entries);
        let [service, node, lifecycle, _] = choices.map(|choice| choice.unwrap_or(has_star));
        let expected =
            (service || node || lifecycle).then_some(Controllers { service, node, lifecycle });
        assert_eq!(entries.join(",").parse().ok(), expected, "{entries:?}");
    }
}

#[test]
fn listen_is_localhost_or_an_address() {
    assert_eq!("0.0.0.0:80".parse(), Ok(Listen::Address(([0; 4], 80).into())));
    assert_eq!("localhost:80".parse(), Ok(Listen::Localhost(80)));
}
