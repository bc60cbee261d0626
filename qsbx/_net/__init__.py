"""A guest's access to the network: the policy, the gate that applies it, and secrets.

A name is resolved on the host, and only an address that was checked is shown or dialled. A name's
rule admits an address once the guest has looked that name up, and covers records such as
`_service._tcp.NAME`. `*` leaves out names with one label, and those under .internal, .local,
.localhost and .home.arpa. HTTPS records lose their address hints and encrypted hello.
"""
