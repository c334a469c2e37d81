//! Which steps of a plan may still run after the cloud has rejected others. No I/O.
//!
//! A rejection stops the steps that would do harm without the rejected one, and no others.

/// How a step bears on the others. Ports are given by their index in the Service.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    Independent,
    /// It runs only if nothing has blocked these ports, and blocks them if it fails.
    Required(Vec<usize>),
    /// A port can do without some of its members. A dependent one needs the port's earlier steps.
    AddMember {
        port: usize,
        is_dependent: bool,
    },
    RemoveMember(usize),
}

impl Role {
    pub(super) fn required(port: usize) -> Self {
        Self::Required(vec![port])
    }
}

#[derive(Clone, Debug)]
pub(super) struct PortProgress {
    wanted_members: usize,
    members_in_place: usize,
    rejected_members: usize,
    had_listener: bool,
    is_blocked: bool,
}

impl PortProgress {
    pub(super) fn new(wanted_members: usize, members_in_place: usize, had_listener: bool) -> Self {
        Self {
            wanted_members,
            members_in_place,
            rejected_members: 0,
            had_listener,
            is_blocked: false,
        }
    }

    /// Whether the cloud has rejected most new members and none is in place. The old ones are then all that the port
    /// has.
    fn lacks_members(&self) -> bool {
        self.members_in_place == 0 && self.rejected_members * 2 > self.wanted_members
    }

    fn can_proceed(&self) -> bool {
        !self.is_blocked && !self.lacks_members()
    }
}

pub(crate) struct Progress(pub(super) Vec<PortProgress>);

impl Progress {
    /// Whether the next step may run. If so, [`record`](Self::record) its result.
    pub(crate) fn admit(&mut self, role: &Role) -> bool {
        match role {
            Role::Independent | Role::AddMember { is_dependent: false, .. } => true,
            Role::AddMember { port, .. } => self.0[*port].can_proceed(),
            Role::RemoveMember(port) => !self.0[*port].lacks_members(),
            Role::Required(ports) => {
                let may_run = ports.iter().all(|&port| self.0[port].can_proceed());
                self.record(role, may_run);
                may_run
            }
        }
    }

    pub(crate) fn record(&mut self, role: &Role, is_accepted: bool) {
        match role {
            Role::AddMember { port, .. } if is_accepted => self.0[*port].members_in_place += 1,
            Role::AddMember { port, .. } => self.0[*port].rejected_members += 1,
            Role::Required(ports) if !is_accepted => {
                ports.iter().for_each(|&port| self.0[port].is_blocked = true);
            }
            _ => {}
        }
    }

    /// Whether every port has its listener, once all steps have had their turn.
    pub(crate) fn serves_all_ports(&self) -> bool {
        self.0.iter().all(|port| port.had_listener || !port.is_blocked)
    }
}
