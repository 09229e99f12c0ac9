"""The formats of instruments' makers. Their libraries work in a sandbox."""
