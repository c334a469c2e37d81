//! This program's own metrics.

use std::time::Duration;

use perkey::cache::Stats;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::grpc::Code;
use crate::messages::Method;

type Labels<const N: usize> = [(&'static str, &'static str); N];

pub(crate) struct DaemonMetrics {
    calls: Family<Labels<2>, Counter>,
    durations: Family<Labels<1>, Histogram>,
    gc_failures: Family<Labels<1>, Counter>,
}

impl DaemonMetrics {
    pub(crate) fn new() -> Self {
        // From 250 microseconds to a minute.
        let histogram = || Histogram::new(exponential_buckets(0.000_25, 4.0, 10));
        Self {
            calls: Family::default(),
            durations: Family::new_with_constructor(histogram),
            gc_failures: Family::default(),
        }
    }

    pub(crate) fn count_call(&self, method: Method, code: Code, time: Duration) {
        self.calls.get_or_create(&[("method", method.name()), ("code", code.name())]).inc();
        self.durations.get_or_create(&[("method", method.name())]).observe(time.as_secs_f64());
    }

    pub(crate) fn count_gc_failure(&self, method: Method) {
        self.gc_failures.get_or_create(&[("method", method.name())]).inc();
    }

    pub(crate) fn render(&self, stats: &Stats, vms: usize, ports: usize) -> String {
        let mut registry = Registry::with_prefix("perkey_snapshotter");
        registry.register("calls", "Calls that have ended", self.calls.clone());
        registry.register("call_duration_seconds", "How long calls took", self.durations.clone());
        registry.register(
            "gc_failures",
            "Calls of garbage collection that a VM failed",
            self.gc_failures.clone(),
        );

        for (name, help, count) in [
            ("vm_connects", "VMs that were found and connected to", stats.created),
            (
                "vm_connect_failures",
                "VMs that could not be found or connected to",
                stats.create_failures,
            ),
            (
                "vm_evictions",
                "VMs that were gone or had moved",
                stats.evicted_unhealthy + stats.invalidated,
            ),
        ] {
            registry.register(name, help, ConstCounter::new(count));
        }
        let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
        for (name, help, count) in [
            ("vms", "VMs in the cache", vms),
            ("metrics_ports", "Ports in use by metrics proxies", ports),
            ("tasks", "Tasks in the runtime", tasks),
        ] {
            registry.register(name, help, ConstGauge::new(count as i64));
        }

        let mut text = String::new();
        encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }
}
