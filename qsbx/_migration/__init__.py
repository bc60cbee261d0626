"""Moving sandboxes between hosts, such that exactly one copy ever runs."""
