//! Where a proxied Service differs from a translated one, as the manual says.
