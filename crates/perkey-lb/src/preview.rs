//! `perkey-lb plan`: prints what `run` would change. It holds no claim, so its fence lets no write pass.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self, Service};
use tokio::time::Instant;

use crate::cli::CommonOptions;
use crate::cloud::{self, Balancer, Reads};
use crate::cluster::Connection;
use crate::context::Context;
use crate::error::Error;
use crate::fence::Fence;
use crate::nodes::Node;
use crate::service::{self, Duty, Identity};
use crate::text::printable;
use crate::{desired, planner};

/// What would happen for one Service.
#[derive(Default)]
struct Preview {
    /// Writes to the cloud.
    changes: Vec<String>,
    notes: Vec<String>,
}

fn describe(balancer: &Balancer) -> String {
    format!("balancer {} ({:?})", balancer.uuid, balancer.name)
}

pub(crate) async fn run(options: CommonOptions) -> anyhow::Result<ExitCode> {
    let cloud = cloud::Client::from_environment(Arc::default())?;
    let connection = Connection::open(options.cluster_id).await?;
    let context = Context::new(cloud, &connection, options.enforce_source_ranges, Fence::default());
    let services: Vec<Service> = context.cluster.list("list Services").await?;
    let nodes: Vec<v1::Node> = context.cluster.list("list Nodes").await?;
    {
        let mut watched = context.watched();
        watched
            .services
            .extend(services.iter().map(Identity::of).map(|me| (me.uid.clone(), me.into())));
        watched.nodes.extend(
            nodes
                .into_iter()
                .filter_map(Node::if_eligible)
                .map(|node| (node.name.clone(), node.into())),
        );
    }
    let reads = Reads::Since(Instant::now());
    let balancers = context.cloud.balancers(reads).await.map_err(Error::Read)?;

    let mut out = io::stdout();
    let (mut count, mut changes, mut errors) = (0, 0, 0);
    for service in services.iter().filter(|service| Duty::of(service) != Duty::None) {
        let (me, mut preview) = (Identity::of(service), Preview::default());
        let result = preview.fill(&context, service, &me, reads).await;
        let is_quiet = preview.changes.is_empty() && result.is_ok();
        writeln!(out, "{me}:{}", if is_quiet { " no change in the cloud" } else { "" })?;
        (count, changes, errors) =
            (count + 1, changes + preview.changes.len(), errors + usize::from(result.is_err()));
        let error = result.err().map(|error| format!("error: {error}"));
        for line in preview.changes.into_iter().chain(preview.notes).chain(error) {
            writeln!(out, "  {}", printable(line))?;
        }
    }
    let orphans = context.orphans(&balancers, Reads::Fresh).await?;
    for orphan in &orphans {
        writeln!(out, "orphan: {}", describe(orphan))?;
    }
    writeln!(
        out,
        "Services: {count}, changes in the cloud: {changes}, errors: {errors}, orphans: {}",
        orphans.len()
    )?;
    Ok(if errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Preview {
    async fn fill(
        &mut self,
        context: &Context,
        service: &Service,
        me: &Identity,
        reads: Reads,
    ) -> Result<(), Error> {
        let standing = context.standing(me, &[], reads).await?;
        self.notes.extend(
            standing
                .lookalikes
                .iter()
                .map(|uuid| format!("warning: balancer {uuid} looks like a duplicate")),
        );
        if service::intent(service).is_some() && standing.owned.is_empty() {
            self.notes.push(
                "note: a balancer was ordered and has not shown up; that is waited for first"
                    .into(),
            );
        }
        if me.duty == Duty::CleanUp {
            self.changes.extend(
                standing.owned.iter().map(|balancer| format!("delete {}", describe(balancer))),
            );
            self.notes.push("on the Service: remove the finalizer".into());
            return Ok(());
        }
        let settings = service::annotations(service).settings()?;
        let balancer = standing.balancer.clone()?;
        let (desired, steps) = match &balancer {
            Some(balancer) => context.steps(service, &settings, balancer, reads).await?,
            None => {
                let (spec, desired) = context.blueprint(service, &settings, reads).await?;
                let zone = spec.zone.as_deref().unwrap_or("the default zone");
                self.changes
                    .push(format!("create balancer {:?} ({}) in {zone}", spec.name, spec.flavor));
                let steps = planner::plan(&desired, &[]);
                (desired, steps)
            }
        };
        self.changes.extend(steps.iter().map(ToString::to_string));
        self.notes
            .extend(desired.warnings.iter().map(|warning| format!("warning: {}", warning.message)));
        if let Some(balancer) = &balancer {
            self.changes.extend(
                standing.twins(balancer).map(|twin| format!("delete twin {}", describe(twin))),
            );
            if me.recorded != Some(balancer.uuid) {
                self.notes.push(format!("on the Service: record {}", describe(balancer)));
            }
            if desired::ingress(&settings, balancer, context.knows_ip_mode)?
                != service::ingress(service)
            {
                self.notes.push("on the Service: update the status".into());
            }
        }
        for &network in &settings.floating_ips {
            if context
                .must_assign(me, network, balancer.as_ref().map(|balancer| balancer.uuid), reads)
                .await?
            {
                self.changes.push(format!("assign floating IP {network}"));
            }
        }
        Ok(())
    }
}
