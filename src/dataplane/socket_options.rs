//! The options that the sockets on both sides of the proxy have.

use std::io;
use std::time::Duration;

use socket2::Socket;

/// The size of a UDP socket's buffers. They hold bursts, and a listener's replies that wait on a client that has
/// vanished, without holding up the others. It is a limit, and costs nothing while the queues are empty.
pub const UDP_BUFFER: usize = 4 << 20;

/// Sets the options that must be in force from the first byte on.
pub fn configure_tcp(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // With an `SO_LINGER` of 0 every close sends RST, our own death included, until both streams have ended cleanly.
    // A FIN would make a stream that was cut off look whole.
    socket.set_linger(Some(Duration::ZERO))?;
    // Without `SO_OOBINLINE`, a read that passes an urgent byte loses it. Some sandboxes have no urgent data at all.
    let _ = socket.set_out_of_band_inline(true);
    Ok(())
}
