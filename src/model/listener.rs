pub struct Capture;
pub struct Gate;
pub struct ListenerId;
pub struct Mark;
pub struct Role;
