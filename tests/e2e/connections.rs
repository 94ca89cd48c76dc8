//! Who connected: `connections`, `top` by client, and the connection log.
