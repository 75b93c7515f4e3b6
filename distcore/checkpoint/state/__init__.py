"""What a checkpoint holds: naming a program's state, and matching it with what another program saved."""
