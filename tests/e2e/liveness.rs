//! Health checks answer at once and tell the truth, whatever else the process is doing.
