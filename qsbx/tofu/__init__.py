"""The OpenTofu provider, which `qsbx tofu install` installs. It has no Python API."""
