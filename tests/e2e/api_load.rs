//! What the proxy asks of an API server, above all of one that is in trouble.
