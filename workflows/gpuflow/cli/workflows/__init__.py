"""The commands that run a workflow: a module for each family, with `add_commands`."""
