"""Python stacks, sampled by py-spy without stopping the process."""
