"""The one way out of a guest: policy, the gate that applies it, and secrets."""
