//! What the simulator assumes where the vendor's clients and manuals are silent.

/// A guess about the real API. Each holds unless [`Config::flipped`](crate::Config::flipped) lists it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Fact {
    /// A write with the read-only token gets 403. Flipped: 401.
    ReadOnlyGets403,
    /// An error in a field is keyed by the field's name. Flipped: by `detail`.
    ErrorsKeyedByField,
    /// Lists come in any order. Flipped: in order of creation.
    ListsUnordered,
    /// Lists show a new object at once. Flipped: half a second later.
    ListsCurrent,
    /// A PATCH takes one attribute. Flipped: any number.
    OneAttributePerPatch,
    /// All tag filters must hold. Flipped: any one.
    AllTagFiltersHold,
    /// Pools, members and listeners may share a name. Flipped: not with a sibling.
    NamesRepeat,
    /// A balancer with no zone takes the project's default. Flipped: it is refused.
    ZoneHasDefault,
    /// A balancer has one listener for a protocol and port. Flipped: any number.
    ListenerPortUnique,
    /// A pool has one member for an address and port. Flipped: any number.
    MemberAddressUnique,
    /// A member with no monitor port shows null. Flipped: it shows its protocol port.
    MonitorPortNull,
    /// A monitor that does not speak HTTP shows `"http": null`. Flipped: `{}`.
    HttpNull,
    /// A regional floating IP can point only into its region. Flipped: anywhere.
    FloatingIpRegional,
    /// Deleting a balancer unassigns its floating IPs. Flipped: they go on naming it.
    DeleteUnassignsFloatingIps,
    /// A balancer with some members down is `degraded`. Flipped: `running`.
    DegradedWhenSomeDown,
    /// A new balancer refuses writes while it is `changing`. Flipped: it takes them.
    ChangingRefusesWrites,
    /// Later writes leave a balancer `running`. Flipped: it is `changing` for a fifth of a second.
    WritesKeepRunning,
    /// A request takes effect though its client has given up. Flipped: it is dropped.
    AbandonedRequestsApply,
    /// Deleting a pool deletes its listeners and monitor. Flipped: a pool that has any cannot be deleted.
    PoolDeleteCascades,
    /// A pool with members cannot be deleted. Flipped: they go with it.
    MembersBlockPoolDelete,
}
