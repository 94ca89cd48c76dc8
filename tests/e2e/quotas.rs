//! What the proxy leaves to the node's other programs, and what it does at its own quotas.
