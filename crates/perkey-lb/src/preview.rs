//! `perkey-lb plan`: prints what `run` would change. It holds no claim, so its fence lets no write pass.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, Service};
use kube::ResourceExt;
use kube::runtime::{reflector, watcher};
use tokio::time::Instant;

use crate::cli::{CommonOptions, Controllers};
use crate::cloud::{self, Balancer, Reads};
use crate::cluster::Connection;
use crate::context::Context;
use crate::error::Error;
use crate::fence::Fence;
use crate::nodes::{Decision, Project};
use crate::service::{self, Duty, Identity};
use crate::survey::Members;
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
    let (store, mut writer) = reflector::store();
    let context =
        Context::new(cloud, &connection, store, options.enforce_source_ranges, Fence::default());
    let nodes: Vec<Node> = context.cluster.list("list Nodes").await?;
    context.watched().set_nodes(&nodes);
    let mut errors = 0;
    if options.controllers.has_node_work() {
        errors += print_nodes(&context, &nodes, options.controllers).await?;
    }
    if options.controllers.service {
        let services: Vec<Service> = context.cluster.list("list Services").await?;
        for service in &services {
            writer.apply_watcher_event(&watcher::Event::Apply(service.clone()));
        }
        errors += print_services(&context, &services).await?;
    }
    Ok(if errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Prints the Nodes that would change or raise a warning, and returns the number of errors.
async fn print_nodes(
    context: &Context,
    nodes: &[Node],
    controllers: Controllers,
) -> anyhow::Result<usize> {
    let servers = context.cloud.servers(Reads::Fresh).await.map_err(Error::Read)?;
    let project = Project::new(&servers, nodes.iter().map(|node| (node, None)));
    let (mut out, mut changed, mut errors) = (io::stdout(), 0, 0);
    for node in nodes {
        let decision = Decision::new(node, controllers, Some(&project), None);
        let confirmed = match decision.delete_for {
            Some(server) => context.confirm_gone(server).await,
            None => Ok(()),
        };
        let mut lines = if confirmed.is_ok() { decision.describe() } else { Vec::new() };
        (changed, errors) =
            (changed + usize::from(!lines.is_empty()), errors + usize::from(confirmed.is_err()));
        lines.extend(decision.warning.map(|warning| format!("warning: {}", warning.message)));
        lines.extend(confirmed.err().map(|error| format!("error: {error}")));
        if !lines.is_empty() {
            writeln!(out, "Node {}:", printable(node.name_any()))?;
        }
        for line in lines {
            writeln!(out, "  {}", printable(line))?;
        }
    }
    writeln!(out, "Nodes: {}, to change: {changed}, errors: {errors}", nodes.len())?;
    Ok(errors)
}

/// Returns the number of errors.
async fn print_services(context: &Context, services: &[Service]) -> anyhow::Result<usize> {
    let reads = Reads::Since(Instant::now());
    let balancers = context.cloud.balancers(reads).await.map_err(Error::Read)?;

    let mut out = io::stdout();
    let (mut count, mut changes, mut errors) = (0, 0, 0);
    for service in services.iter().filter(|service| Duty::of(service) != Duty::None) {
        let (me, mut preview) = (Identity::of(service), Preview::default());
        let result = preview.fill(context, service, &me, reads).await;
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
    Ok(errors)
}

impl Preview {
    async fn fill(
        &mut self,
        context: &Context,
        service: &Service,
        me: &Identity,
        reads: Reads,
    ) -> Result<(), Error> {
        let ownership = context.ownership(me, &[], reads).await?;
        self.notes.extend(
            ownership
                .lookalikes
                .iter()
                .map(|uuid| format!("warning: balancer {uuid} looks like a duplicate")),
        );
        if service::intent(service).is_some() && ownership.owned.is_empty() {
            self.notes.push(
                "note: a balancer was ordered and has not shown up; that is waited for first"
                    .into(),
            );
        }
        if me.duty == Duty::CleanUp {
            self.changes.extend(
                ownership.owned.iter().map(|balancer| format!("delete {}", describe(balancer))),
            );
            self.notes.push("on the Service: remove the finalizer".into());
            return Ok(());
        }
        let settings = service::annotations(service).settings()?;
        let balancer = ownership.balancer.clone()?;
        let nodes = context.watched().selected_by(service);
        let (desired, plan) = match &balancer {
            Some(balancer) => {
                context.plan(service, &settings, &nodes, balancer, reads, Members::Read).await?
            }
            None => {
                let (spec, desired) =
                    context.plan_creation(service, &settings, &nodes, reads).await?;
                let zone = spec.zone.as_deref().unwrap_or("the default zone");
                self.changes
                    .push(format!("create balancer {:?} ({}) in {zone}", spec.name, spec.flavor));
                let plan = planner::plan(&desired, &[]);
                (desired, plan)
            }
        };
        self.changes.extend(plan.steps().map(ToString::to_string));
        self.notes
            .extend(desired.warnings.iter().map(|warning| format!("warning: {}", warning.message)));
        if let Some(balancer) = &balancer {
            self.changes.extend(
                ownership.twins(balancer).map(|twin| format!("delete twin {}", describe(twin))),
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
        for name in &settings.floating_ips {
            if context
                .must_assign(me, name, balancer.as_ref().map(|balancer| balancer.uuid), reads)
                .await?
            {
                self.changes.push(format!("assign floating IP {name}"));
            }
        }
        Ok(())
    }
}
