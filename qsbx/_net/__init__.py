"""A guest's access to the network: the policy, the gate that applies it, and secrets."""
