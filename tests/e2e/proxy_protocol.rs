//! The PROXY protocol header that TCP backends can ask for.
