//! Ports that no other test can be given.
//!
//! Binding port 0 and closing it is a race: the kernel may give the port to any outgoing connection before the
//! server binds it. So ports come from below the kernel's own range, and each is reserved among test processes by
//! holding the UDP port of the same number, which the kernel frees when the process ends.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

const FIRST: u32 = 12_000;
const COUNT: u32 = 18_000;

/// A loopback TCP port that stays this process's until it ends, so a server can be restarted on it.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    for _ in 0..COUNT {
        let offset =
            std::process::id().wrapping_mul(97).wrapping_add(TRIED.fetch_add(1, Ordering::Relaxed));
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, (FIRST + offset % COUNT) as u16));
        if let Ok(reservation) = UdpSocket::bind(address)
            && can_bind(address).is_ok()
        {
            std::mem::forget(reservation);
            return address.port();
        }
    }
    panic!("no free port from {FIRST} to {}", FIRST + COUNT);
}

/// `127.0.0.1` with a [`free_port`].
pub fn free_address() -> SocketAddr {
    (Ipv4Addr::LOCALHOST, free_port()).into()
}

/// Never listens, so a copy of the socket in a child that another thread is starting cannot block the server.
fn can_bind(address: SocketAddr) -> rustix::io::Result<()> {
    let socket =
        net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)
}
