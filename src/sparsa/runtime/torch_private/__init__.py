"""Every use of a private PyTorch interface, so that a new PyTorch release is checked in one place."""
