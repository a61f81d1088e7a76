"""One process: its phases, its peers, its ops, its stacks and its threads."""
