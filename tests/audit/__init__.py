"""The audit log. None of these tests starts a VM."""
