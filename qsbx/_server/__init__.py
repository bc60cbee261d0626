"""A host with its sockets: who gets in, what each may do, and what is cleared up after them."""
