//! What the log and the metrics say of single endpoints, and of first errors.
